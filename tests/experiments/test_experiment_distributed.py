"""Compares several CPU processes on loopback with a single process. A launch is slow, so one covers everything."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torchrun_worker
from safetensors.torch import load_file
from toy_study import ToyModel, compute_loss, create_batch, read_directory, run_study

from tokenmixers.errors import UsageError
from tokenmixers.experiments.training import create_accelerator, train

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


# With three, the order in which gradients are summed shows in their last bits.
@pytest.mark.parametrize("processes", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_torchrun_matches_single_process(tmp_path, processes):
    torchrun = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, f"--nproc-per-node={processes}"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    launch = subprocess.run(
        [*torchrun, torchrun_worker.__file__, str(tmp_path)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert launch.returncode == 0, launch.stderr
    directories = [tmp_path / str(rank) for rank in range(processes)]
    observations = [json.loads((directory / "observations.json").read_text()) for directory in directories]
    check_training(directories, observations)
    check_errors(observations)
    check_studies(directories, observations)


def check_training(directories, observations):
    shard_sizes = [3, 4] if len(directories) == 2 else [2, 2, 3]
    assert [set(rank["sizes"]) for rank in observations] == [{size} for size in shard_sizes]
    assert len({rank["draws"][0] for rank in observations}) == len(directories)
    for name, recipe in torchrun_worker.RECIPES.items():
        expected_model = ToyModel(noisy=False)
        trained = train(expected_model, create_batch, compute_loss, recipe, create_accelerator("cpu"))
        for directory, rank in zip(directories, observations, strict=True):
            torch.testing.assert_close(
                load_file(directory / name), dict(expected_model.state_dict()), rtol=0, atol=1e-6
            )
            assert rank[name][1] == pytest.approx(trained.loss_curve, rel=1e-5)
            assert rank[name] == observations[0][name]
    for precision in ("no", "fp16"):
        files = [
            directory / f"{name}-{precision}" for directory in directories for name in ("uninterrupted", "resumed")
        ]
        assert len({file.read_bytes() for file in files}) == 1


def check_errors(observations):
    for rank in observations:
        assert f"A batch of 1 cannot be sharded over {len(observations)} processes" in rank["small batch"]
        assert rank["nan in one"].startswith("Diverged: ")
        assert "steps was 2 and is now 3" in rank["changed"]
        assert "Process 1 has other settings or data" in rank["unequal"]
        assert [failure["error"] for failure in rank["failures"]] == ["The measured score is not finite."]
    assert "Another process of this run has stopped" in observations[1]["main gone"]


def check_studies(directories, observations):
    main, *others = directories
    assert read_directory(main / "resumed") == read_directory(main / "uninterrupted")
    results = json.loads((main / "uninterrupted" / "results.json").read_text())
    assert (len(results["runs"]), len(results["failures"])) == (4, 1)
    assert all(rank["uninterrupted"] == rank["resumed"] == results for rank in observations)
    assert not [path for directory in others for path in directory.iterdir() if path.is_dir() or "state" in path.name]

    before = read_directory(main / "killed")
    with pytest.raises(UsageError, match=f"processes was {len(directories)} and is now 1"):
        run_study(main / "killed")
    assert read_directory(main / "killed") == before
    assert run_study(main / "uninterrupted").results == results

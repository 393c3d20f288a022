import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from toy_study import ARMS, Killed, create_kill_callback, open_study, read_directory, run_study

from tokenmixers import files
from tokenmixers.errors import UsageError
from tokenmixers.experiments.results import read_results
from tokenmixers.experiments.study import format_arm_name, lifecycle
from tokenmixers.experiments.training import loop

FIXTURES = Path(__file__).parent / "fixtures"
A, NAN, B = ARMS


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def finish_arms(out, arms=(A,), **options):
    with open_study(out, arms, **options) as study:
        for arm in study.pending:
            with study.arm(arm):
                study.add(arm, [{"score": 1.0}])
        study.finish()
    return study


def assert_rejected(out, message, **options):
    before = read_directory(out)
    with pytest.raises(UsageError, match=message):
        finish_arms(out, **options)
    assert read_directory(out) == before


def test_diverged_arm_is_recorded_and_others_finish(tmp_path):
    study = run_study(tmp_path)
    results = read_results(tmp_path / "results.json")
    assert results == study.results
    assert (results["version"], results["experiment"], results["complete"]) == (3, "toy", True)
    assert [(run["mixer"], run["seed"], run["rate"]) for run in results["runs"]] == [
        (mixer, 0, rate) for mixer in "ab" for rate in (1, 2)
    ]
    error = "Training diverged: the loss is nan at step 1. Try a lower learning rate."
    assert results["failures"] == [{**NAN, "error": error}]
    assert f"nan-seed0: {error}" in study.console.file.getvalue()
    assert {name for name, data in read_directory(tmp_path).items() if data} == {
        "results.json",
        "runs/a-seed0/model.safetensors",
        "runs/b-seed0/model.safetensors",
        "runs/checkpoints/base.safetensors",
    }


def test_resume_after_kill_at_any_point_gives_same_files(tmp_path, monkeypatch):
    """A copy of the directory, taken at some moment, is what SIGKILL would leave then: no clean-up has run."""
    expected, snapshots = tmp_path / "expected", []

    def take_snapshot(*_):
        if expected.exists() and (not snapshots or read_directory(expected) != read_directory(snapshots[-1])):
            snapshots.append(shutil.copytree(expected, tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        patch.setattr(files, "flush_to_disk", take_snapshot)  # Called before and after each file is replaced.
        patch.setattr(lifecycle, "flush_outputs", take_snapshot)  # Called before each arm is recorded.
        run_study(expected, on_step=take_snapshot, arms=[NAN, A])
    temporary_paths = [path for directory in snapshots for path in directory.rglob(f"*{files.STAGING_SUFFIX}/*")]
    expected_names = {"results.json", "base.safetensors", "first.safetensors", "training.safetensors"}
    assert {path.name for path in temporary_paths} == expected_names
    for path in temporary_paths:
        path.write_bytes(path.read_bytes()[:50])
    steps_left = []
    for directory in snapshots:
        steps = []
        run_study(directory, on_step=steps.append, arms=[NAN, A])
        assert read_directory(directory) == read_directory(expected)
        steps_left.append(len(steps))
    assert [steps for steps, _ in itertools.groupby(steps_left)] == list(range(8, -1, -1))


def test_resume_skips_ended_arms_and_adds_new_ones(tmp_path):
    run_study(tmp_path / "grown", arms=[A, NAN])
    with open_study(tmp_path / "grown") as study:
        assert study.pending == [B]
        with study.arm(B):
            assert not read_results(tmp_path / "grown" / "results.json")["complete"]
    run_study(tmp_path / "grown")
    run_study(tmp_path / "grown", on_step=create_kill_callback(1))
    run_study(tmp_path / "expected")
    assert read_directory(tmp_path / "grown") == read_directory(tmp_path / "expected")


def test_arm_is_distinct_from_arm_with_more_keys(tmp_path):
    finish_arms(tmp_path, [{**A, "frames": (1, 2)}])
    with open_study(tmp_path, [A, {**A, "frames": (1, 2)}]) as study:
        assert study.pending == [A]


def test_extra_result_keys_survive_resume(tmp_path):
    with open_study(tmp_path, [A, B]) as study:
        study.results["anchors"] = [{"name": "JPEG"}]
        with study.arm(A):
            study.add(A, [{"score": 1}])
    assert finish_arms(tmp_path, [A, B]).results["anchors"] == [{"name": "JPEG"}]


FIXED = {"recipe": {"steps": 2, "betas": (0.8, 0.9)}, "clips": ["x"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"fixed": FIXED | {"recipe": {"steps": 3, "betas": (0.8, 0.9)}}},
            r"settings: recipe.steps was 2 and is now 3\.",
        ),
        ({"fixed": FIXED | {"clips": ["y"]}}, r'clips\[0\] was "x" and is now "y"'),
        ({"fixed": FIXED | {"dim": None}}, "dim was unset and is now null"),
        ({"fixed": {"recipe": FIXED["recipe"]}}, "clips was .* and is now unset"),
        ({"precision": "bf16"}, 'precision was "no" and is now "bf16"'),
        ({"arms": [B]}, "no longer requested: a-seed0"),
    ],
)
def test_changed_settings_are_rejected(tmp_path, change, message):
    finish_arms(tmp_path, fixed=FIXED)
    assert_rejected(tmp_path, message, **{"fixed": FIXED} | change)
    assert finish_arms(tmp_path, fixed=FIXED).results["runs"] == [{**A, "score": 1.0}]


def test_checkpoint_alone_fixes_settings(tmp_path):
    with pytest.raises(Killed):
        run_study(tmp_path, on_step=create_kill_callback(1))
    assert_rejected(tmp_path, "steps was 2 and is now 3", fixed={"steps": 3})


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("results.json", (FIXTURES / "results-v1.json").read_bytes()),
        ("results.json", b'{"version": 2}'),
        ("results.json", b'{"version": 4}'),
        ("results.json", b"[1"),
        ("results.md", b"user data"),
        ("runs/notes.txt", b"user data"),
        ("runs", b"user data"),
        (".lock", b"user data"),
    ],
    ids=range(8),
)
def test_directory_with_foreign_results_is_rejected(tmp_path, name, data):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(data)
    assert_rejected(tmp_path, "Choose another directory")


def test_resume_keeps_user_files_under_runs(tmp_path):
    finish_arms(tmp_path)
    for name in ("runs/a-seed0/checkpoints/tuned.safetensors", "runs/b-seed0/model.safetensors"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(b"user data")
    expected = read_directory(tmp_path)
    finish_arms(tmp_path)
    assert read_directory(tmp_path) == expected
    assert_rejected(tmp_path, "b-seed0 holds files that this study did not write", arms=[A, B])


def test_file_as_output_directory_is_rejected(tmp_path):
    (tmp_path / "file").write_text("user data")
    for out, message in ((tmp_path / "file", "is a file"), (tmp_path / "file" / "below", "Cannot write")):
        with pytest.raises(UsageError, match=message):
            finish_arms(out)
    assert read_directory(tmp_path) == {"file": b"user data"}


def test_concurrent_study_is_rejected_while_locked(tmp_path):
    with open_study(tmp_path, [A]) as first, first.arm(A):
        assert_rejected(tmp_path, "Another command is running")
        first.add(A, [{"score": 2.0}])
    assert finish_arms(tmp_path).results["runs"] == [{**A, "score": 2.0}]


@pytest.mark.parametrize("out", [".", "new/deeper"])
def test_failed_first_attempt_removes_created_files(tmp_path, out):
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(UsageError, match="bad clip"), open_study(tmp_path / out) as study, study.arm(A):
        raise UsageError("bad clip")
    assert read_directory(tmp_path) == {"notes.txt": b"user data"}


def test_kill_before_any_output_allows_new_settings(tmp_path):
    with open_study(tmp_path / "first") as study, study.arm(A):
        shutil.copytree(tmp_path / "first", tmp_path / "killed")
    assert finish_arms(tmp_path / "killed", fixed={"steps": 3}).results["fixed"] == {"steps": 3}


def test_non_finite_metric_fails_only_its_arm(tmp_path):
    with open_study(tmp_path, [A]) as study:
        with study.arm(A):
            study.add(A, [{"score": 1.0}, {"clips": [{"bpp": float("nan")}]}])
        study.finish()
    assert (study.results["runs"], study.results["failures"]) == (
        [],
        [{**A, "error": "The measured bpp is not finite."}],
    )


@pytest.mark.parametrize(
    ("value", "message"), [(float("inf"), "limit must be finite"), (Path("a"), "must be JSON-serializable")]
)
def test_non_json_settings_are_rejected(tmp_path, value, message):
    assert_rejected(tmp_path, message, fixed={"recipe": {"limit": value}})


def test_duplicate_or_unfinished_arm_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="a-seed0 is requested 2 times"):
        open_study(tmp_path, [A, {"seed": 0, "mixer": "a"}])
    with open_study(tmp_path, [A, B]) as study:
        with study.arm(A):
            study.add(A, [{}])
            with pytest.raises(UsageError, match="not one of the study's pending arms"):
                study.add(A, [{}])
        with pytest.raises(UsageError, match="b-seed0 added no runs"):
            study.finish()


def test_format_arm_name_escapes_path_characters():
    assert format_arm_name({"seed": 1, "rate": 0.5, "context": 0, "mixer": "cnn"}) == "cnn-seed1-context0-rate0.5"
    assert format_arm_name({"mixer": "../a/b:c", "seed": 0}) == "..%2Fa%2Fb%3Ac-seed0"
    assert format_arm_name({"mixer": ".."}) == "_.."


def test_read_results_converts_version_1():
    stored = json.loads((FIXTURES / "results-v1.json").read_text())
    runs = [run | {"quant_step": 16.0, "context_frames": 2, "is_estimate": False} for run in stored["runs"]]
    added = {"failures": [], "fixed": {}, "color": "rgb", "is_psnr_pooled": True}
    assert read_results(FIXTURES / "results-v1.json") == stored | added | {"version": 3, "runs": runs}


def test_version_2_study_resumes_with_its_optimizer(tmp_path):
    stored = json.loads((FIXTURES / "results-v2.json").read_text()) | {"fixed": {"optimizer": "muon"}}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert_rejected(tmp_path, 'optimizer was "muon-linear" and is now "muon"', fixed={"optimizer": "muon"})
    with open_study(tmp_path, fixed={"optimizer": "muon-linear"}) as study:
        study.save()
    assert read_results(tmp_path / "results.json")["fixed"] == {"optimizer": "muon-linear"}


def test_version_2_atem_study_is_not_resumed(tmp_path):
    stored = json.loads((FIXTURES / "results-v2.json").read_text()) | {"experiment": "atem"}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert_rejected(tmp_path, "training recipe .* `tokenmixers atem evaluate`")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_2_results_resume(tmp_path, encoding):
    text = (FIXTURES / "results-v2.json").read_text()
    (tmp_path / "results.json").write_text(text, encoding=encoding, newline="\r\n")
    with open_study(tmp_path) as study:
        assert study.pending == [B]
        assert study.results == json.loads(text) | {"version": 3}


def test_resume_on_other_machine_is_recorded(tmp_path, monkeypatch):
    first = finish_arms(tmp_path).results
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    later = finish_arms(tmp_path, [A, B]).results
    assert "several_machines" not in first and later["several_machines"] and later["machine"] == first["machine"]


@pytest.mark.parametrize("has_work", [False, True])
def test_interrupt_prints_resume_hint_only_with_output(has_work, tmp_path):
    study = open_study(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt), study:
        if has_work:
            with study.arm(ARMS[0]):
                study.add(ARMS[0], [{"rate": 1}])
        raise KeyboardInterrupt
    assert ("Run the same command again to resume" in study.console.file.getvalue()) == has_work

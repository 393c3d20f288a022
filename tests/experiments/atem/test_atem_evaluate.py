import json
import os
import shutil
import subprocess
import sys
from fractions import Fraction
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from tokenmixers import Mixer, register_mixer
from tokenmixers.cli import main
from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem import anchor_curves, evaluation, model_scoring, plots, training_overlap
from tokenmixers.experiments.atem.compare import AtemExperiment, compare
from tokenmixers.experiments.atem.evaluate import evaluate
from tokenmixers.experiments.atem.scoring_settings import EvaluateSettings
from tokenmixers.experiments.atem.settings import CompareSettings
from tokenmixers.experiments.video import writing
from tokenmixers.experiments.video.finding import read_frames
from tokenmixers.integrations.vct import Codec, VCTConfig, VideoModel, save_model
from tokenmixers.utils.video import ColorTags, Playback, from_levels

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL_FIXTURES = Path(__file__).parents[2] / "integrations" / "vct" / "fixtures"
HEIGHT, WIDTH = 32, 48


def write_y4m(path, seed, length=5):
    """Write noise as 8-bit YUV 4:2:0."""
    frames = np.random.default_rng(seed).integers(100, 156, (length, HEIGHT * WIDTH * 3 // 2), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    header = f"YUV4MPEG2 W{WIDTH} H{HEIGHT} F25:1 Ip C420jpeg\n".encode()
    path.write_bytes(header + b"".join(b"FRAME\n" + frame.tobytes() for frame in frames))
    return frames


def write_model(path, mixer="pooling", seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"dim": 8, "patch": 8, "block": 2, "depths": (1, 1, 1), "ends": "guided"}  # Few sequential steps.
    options = sizes | {"quant_step": (8, 32), "color": "yuv420"} | options
    path.parent.mkdir(parents=True, exist_ok=True)
    save_model(VideoModel(VCTConfig.preset("small", mixer, **options)), path)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A directory with a model and two test clips. Plots and the MAC count, which are slow, are skipped."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model_scoring, "count_macs_per_block", lambda _: 1)
    for name in (name for name in vars(plots) if name.startswith("plot_")):
        monkeypatch.setattr(plots, name, lambda *_: b"")
    write_model(tmp_path / "model.safetensors")
    write_y4m(tmp_path / "test" / "A" / "a.y4m", 1, length=3)
    write_y4m(tmp_path / "test" / "B" / "b.y4m", 2)


def run_evaluate(*models, out="out", test="test", **options):
    options = {"anchors": "none", "device": "cpu", "check_frames": 2} | options
    models = tuple(map(Path, models or ["model.safetensors"]))
    return evaluate(EvaluateSettings(models=models, out=Path(out), test=Path(test), **options))


def get_points(results):
    return [(clip["bpp"], clip["psnr"]) for run in results["runs"] for clip in run["clips"]]


def test_estimate_matches_real_files_and_source_planes(capsys):
    arguments = "model.safetensors --test test --out out --quant-step 12 20 --intra-period 2 --anchors x264"
    assert main(["atem", "evaluate", *arguments.split()]) == 0
    assert capsys.readouterr().out.rstrip().endswith(str(Path("out/results.html")))
    estimated = json.loads(Path("out/results.json").read_text())
    coded = run_evaluate(out="files", quant_step=(12, 20), intra_period=2, rate="files")
    assert [run["is_estimate"] for run in estimated["runs"] + coded["runs"]] == [True, True, False, False]
    assert np.allclose(get_points(estimated), get_points(coded), rtol=0.01)
    assert estimated["summary"]["classes"]["x264"]["B"]["pooling"] > -1

    codec, bitstream = Codec("model.safetensors"), Path("files/runs/pooling-seed0/clip1-step12.atem").read_bytes()
    luma = write_y4m(Path("copy.y4m"), 2)[:, : HEIGHT * WIDTH].reshape(-1, HEIGHT, WIDTH)
    decoded = [frame.pixels[..., 0].numpy() for frame in codec.decode(bitstream)]
    clip = coded["runs"][0]["clips"][1]
    assert clip["psnr_y"] == pytest.approx(np.mean(list(map(peak_signal_noise_ratio, luma, decoded))))
    assert clip["bpp"] == 8 * len(bitstream) / luma.size and codec.open(bitstream).header.intra_period == 2

    (check,) = estimated["runs"][0]["checks"]
    assert check["bytes"] == Path("out/runs/pooling-seed0/sample0-step12.atem").stat().st_size
    sample_seconds = sum(run["checks"][0]["decode_seconds"] for run in estimated["runs"])
    assert estimated["runs"][0]["decode_seconds"] == pytest.approx(sample_seconds * 8 / 6)  # 8 frames, 6 in the samples


def test_odd_sized_10_bit_clip_keeps_its_color_tags():
    levels = 100 + 50 * torch.rand(3, 19, 21, 3, generator=torch.Generator().manual_seed(0))
    playback = Playback(color_tags=ColorTags(matrix=1, primaries=1, transfer=1, sample_range=2, chroma_location=1))
    writing.write_video(Path("tagged.mkv"), from_levels(levels, "yuv420", 10), Fraction(25), playback=playback)
    (run,) = run_evaluate(test="tagged.mkv", quant_step=(8,), check_frames=3)["runs"]
    header = Codec("model.safetensors").open(Path("out/runs/pooling-seed0/sample0-step8.atem").read_bytes()).header
    assert (header.playback, header.bit_depth) == (playback, 10)
    assert run["psnr"] == pytest.approx(run["checks"][0]["psnr"], abs=0.01)
    assert np.array_equal(Image.open("out/runs/bit_map_frame.png"), list(read_frames(Path("tagged.mkv")))[2])


def test_anchor_curves_cover_every_plane_of_every_clip():
    results = run_evaluate(anchors="x264,x265", quant_step=(12, 20))
    for name, metric, index in product(("x264 4:2:0", "x265 4:2:0"), ("psnr", "psnr_y", "psnr_u"), range(2)):
        points = [point for point in results["anchors"] if point["name"] == name]
        anchor, model = ([point["clips"][index][metric] for point in curve] for curve in (points, results["runs"]))
        assert min(anchor) < min(model) and max(anchor) > max(model) and len(points) < 8
    point = results["anchors"][0]
    assert point["bpp"] == 8 * sum(clip["bytes"] for clip in point["clips"]) / (8 * HEIGHT * WIDTH)


def test_mixer_that_reads_later_tokens_is_rejected(isolated_registry):
    @register_mixer("leaky")
    class LeakyMixer(Mixer):
        def mix(self, x, context, state):
            return x.roll(-1, dims=1), {}

    torch.manual_seed(0)
    model = VideoModel(VCTConfig.preset("small", "leaky", dim=8, block=2, ends="guided", color="yuv420"))
    for parameter in model.parameters():  # Zero-initialized output weights would hide the mixer.
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    save_model(model, "leaky.safetensors")
    with pytest.raises(UsageError, match=r"leaky-seed0: .*later tokens"):
        run_evaluate("leaky.safetensors")


@pytest.mark.parametrize("field", ["file_bits", "pixels"])
def test_wrong_estimate_is_rejected(monkeypatch, field):
    estimate_frames = evaluation.estimate_frames

    def estimate_wrongly(*arguments):
        for estimate in estimate_frames(*arguments):
            yield estimate._replace(**{field: getattr(estimate, field) // 2})

    monkeypatch.setattr(evaluation, "estimate_frames", estimate_wrongly)
    with pytest.raises(UsageError, match=r"pooling-seed0: The estimate for 2 frames of A/a.y4m .* --rate files"):
        run_evaluate()


@pytest.mark.parametrize(
    ("module", "name"), [(evaluation, "estimate_clip"), (anchor_curves, "measure_anchor")], ids=["model", "anchor"]
)
def test_interrupted_evaluation_repeats_only_unfinished_task(monkeypatch, module, name):
    function, calls = getattr(module, name), []

    def count_or_interrupt(*arguments):
        calls.append(arguments)
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(module, name, count_or_interrupt)
    interrupted_call = None
    options = {"anchors": "x264" if module is anchor_curves else "none", "test_frames": 2}
    expected = run_evaluate(out="expected", **options)
    call_count, interrupted_call = len(calls), len(calls) + 4
    with pytest.raises(KeyboardInterrupt):
        run_evaluate(**options)
    for path in Path("out").rglob("*.jsonl"):
        path.write_text(path.read_text() + '\n{"version": 1, "key": "trunc')
    results = run_evaluate(**options)
    assert len(calls) == 2 * call_count + 1
    assert get_points(results) == get_points(expected) and results["anchors"] == expected["anchors"]


def test_resume_rejects_changed_model_and_accepts_added_one():
    run_evaluate()
    write_model(Path("identity.safetensors"), "identity")
    assert len(run_evaluate("model.safetensors", "identity.safetensors")["runs"]) == 4
    write_model(Path("model.safetensors"), seed=1)
    with pytest.raises(UsageError, match=r"model\.safetensors differs from the model that out scored"):
        run_evaluate("model.safetensors", "identity.safetensors")


def test_unrelated_models_of_one_mixer_are_not_averaged():
    write_model(Path("wide/model.safetensors"), dim=16)
    results = run_evaluate("model.safetensors", "wide/model.safetensors", "./model.safetensors", quant_step=(16,))
    assert [run["mixer"] for run in results["runs"]] == ["pooling (model)", "pooling (wide/model)"]
    assert "are not recorded" in results["warnings"][0]


def test_study_is_scored_as_by_compare_and_refuses_its_training_clips(monkeypatch):
    monkeypatch.setattr(AtemExperiment, "_run_smoke_test", lambda *_: None)
    monkeypatch.setattr(training_overlap, "MAX_LISTED_CLIPS", 1)
    write_y4m(Path("train/listed.y4m"), 4)
    write_y4m(Path("train/unlisted.y4m"), 3)
    options = {"mixers": "identity", "seeds": 2, "steps": 1, "batch_size": 2, "dim": 8, "sweeps": False}
    options |= {"ends": "guided", "depths": (1, 1, 1), "check_frames": 1}
    paths = {name: Path(name) for name in ("train", "test")}
    study = compare(CompareSettings(out=Path("study"), anchors="none", device="cpu", **paths, **options))
    results = run_evaluate("study", check_frames=1)
    assert get_points(results) == get_points(study) and results["warnings"] == []
    assert [run["train_seconds"] for run in results["runs"]] == [run["train_seconds"] for run in study["runs"]]

    for name, model in (("listed", "study"), ("unlisted", "study/runs/identity-seed1/model.safetensors")):
        shutil.copy(f"train/{name}.y4m", "test/renamed.y4m")
        with pytest.raises(UsageError, match=r"study was trained or validated on renamed\.y4m"):
            run_evaluate(model, out="overlap", test_frames=2, test_side=24)
    Path("study/results.json").write_text(json.dumps(study | {"failures": [{"mixer": "identity", "seed": 2}]}))
    (run,) = run_evaluate("study", out="overlap", seeds=1, test_side=24, allow_training_clips=True)["runs"]
    markdown = Path("overlap/results.md").read_text()
    assert run["seed"] == 0 and "these are not held-out results" in markdown
    assert "identity with seed 2 diverged" in markdown and "downscaled to a height and width of at most 24" in markdown

    write_model(Path("study/runs/identity-seed0/model.safetensors"))
    with pytest.raises(UsageError, match="is not the model that the study study trained"):
        run_evaluate("study", out="replaced", seeds=1, quant_step=(16,))


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_study_of_earlier_release_is_evaluated(write_video, version):
    stored = json.loads((FIXTURES / ("results-v1.json" if version == 1 else "results-atem-v2.json")).read_text())
    run = stored["runs"][0]
    stored |= {"runs": [run], "train": [{"name": "old.avi", "frames": 9, "width": 40, "height": 36}]}
    (model := Path("study", run["model"])).parent.mkdir(parents=True)
    shutil.copy(MODEL_FIXTURES / f"model-v{version}.safetensors", model)
    Path("study/results.json").write_text(json.dumps(stored))
    write_video(Path("new.mkv"), 1, length=3)
    result = run_evaluate("study", test="new.mkv", check_frames=1)["runs"][0]
    bitstream = Codec(model).encode(read_frames(Path("new.mkv")), quant_step=result["quant_step"]).data
    assert result["mixer"] == run["mixer"] and result["bytes"] == pytest.approx(len(bitstream), rel=0.01)
    write_video(Path("old.mkv"), 1)
    with pytest.raises(UsageError, match=r"validated on old\.mkv"):
        run_evaluate("study", test="old.mkv", out="overlap")


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (["missing"], {}, "no study directory or model file at missing"),
        (["test"], {}, "test has no results.json"),
        (["test/A/a.y4m"], {}, "Cannot load the model"),
        (["model.safetensors", "rgb.safetensors"], {}, "pooling codes yuv420 and identity codes rgb"),
        ([], {"quant_step": (4,)}, "pooling: .* steps from 8 to 32, not for 4"),
        ([], {"mixers": "poling"}, "Did you mean 'pooling'"),
        ([], {"anchors": "x266"}, "Unknown anchor 'x266'"),
        ([], {"check_frames": 0}, "check_frames"),
        ([], {"overlay": (Path("missing.json"),)}, "overlay missing.json: No such file"),
        ([], {"test": "rgb.mkv"}, r"rgb\.mkv"),
    ],
)
def test_invalid_input_is_rejected_without_output(write_video, models, options, message):
    write_model(Path("rgb.safetensors"), "identity", color="rgb")
    write_video(Path("rgb.mkv"))
    with pytest.raises(UsageError, match=message):
        run_evaluate(*models, **options)
    assert not Path("out").exists()


@pytest.mark.slow
def test_two_processes_match_single_process():
    expected = run_evaluate(rate="files", anchors="x264")
    command = "atem evaluate model.safetensors --test test --out two --rate files --anchors x264 --device cpu"
    loopback = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --nproc-per-node=2"
    launch = [sys.executable, *f"-m torch.distributed.run {loopback} -m tokenmixers {command}".split()]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run(launch, env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface}, check=True)
    results = json.loads(Path("two/results.json").read_text())
    assert np.allclose(get_points(results), get_points(expected))
    assert [point["bytes"] for point in results["anchors"]] == [point["bytes"] for point in expected["anchors"]]
    files = [{path.name: path.read_bytes() for path in Path(out).rglob("*.atem")} for out in ("out", "two")]
    assert files[0] == files[1] and len(files[0]) == 4

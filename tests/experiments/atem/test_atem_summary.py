import copy
import io
import json
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem import plots
from tokenmixers.experiments.atem.sequence_classes import classify_clip
from tokenmixers.experiments.atem.summary import report_study
from tokenmixers.experiments.results import read_results

PLOT_FUNCTIONS = [name for name in vars(plots) if name.startswith("plot_")]
SIZES = {"attention": 1.0, "identity": 1.25, "cnn+cnn+finch": 0.8, "mlp": 1.001}
CLIPS = [
    {"name": "small", "frames": 10, "width": 176, "height": 144},
    {"name": "large", "frames": 30, "width": 640, "height": 272},
]


def create_point(psnr, scales):
    """On each clip the rate is its scale at 36 dB, and doubles every 6 dB."""
    clips = []
    for clip, scale in zip(CLIPS, scales, strict=True):
        metrics = {"bpp": scale * 2 ** ((psnr - 36) / 6), "psnr": psnr, "ms_ssim": 1 - 10 ** ((14 - psnr) / 10)}
        clips.append({"name": clip["name"], **metrics})
    pixels = [clip["frames"] * clip["width"] * clip["height"] for clip in CLIPS]
    return {**metrics, "bpp": float(np.average([clip["bpp"] for clip in clips], weights=pixels)), "clips": clips}


def create_runs(mixer, size, context_frames=2, steps=(8, 16, 32), seeds=(0, 1, 2)):
    """Seeds are 1% apart, and each mixer's PSNR is a little different."""
    return [
        {"mixer": mixer, "seed": seed, "context_frames": context_frames, "quant_step": step, "parameters": 1000}
        | {"macs_per_pixel": 50, "train_seconds": 10 + seed, "encode_seconds": 2.0, "decode_seconds": 4.0}
        | create_point(60 - 6 * float(np.log2(step)) + len(mixer) / 100, [size * (0.99 + seed / 100)] * 2)
        for seed in seeds
        for step in steps
    ]


def create_results(**options):
    variants = {"JPEG 4:2:0": (4, 8), "JPEG 4:4:4": (5, 2), "x264 4:2:0": (0.5, 0.5)}
    return {
        "settings": {"context_frames": 2},
        "test": CLIPS,
        "notes": ["A <b>note</b>."],
        "runs": [run for mixer, size in SIZES.items() for run in create_runs(mixer, size, **options)],
        "anchors": [
            {"name": name, "setting": psnr, **create_point(psnr, scales)}
            for name, scales in variants.items()
            for psnr in range(21, 50, 4)
        ],
    }


def add_sweeps_and_bit_maps(results, out):
    Image.new("RGB", (10, 7)).save(out / "frame.png")
    results |= {"bit_map_frame": "frame.png", "token_side": 4}
    for index, run in enumerate(
        run for run in results["runs"] if run["quant_step"] == 16 and run["context_frames"] == 2
    ):
        size = SIZES[run["mixer"]] * (0.99 + run["seed"] / 100)
        run["sweeps"] = {"shift": [{"x": 0, "bpp": 1.0, "psnr": 36.0}, {"x": 4, "bpp": 4 * size, "psnr": 36.0}]}
        run["bit_map"] = f"map{index}.npy"
        np.save(out / run["bit_map"], np.pad(np.full((2, 3), size, np.float32), ((0, 2), (0, 1)), constant_values=99))
    return results


def run_report(out, results):
    console = Console(file=io.StringIO(), width=80)
    return report_study(out, results, console), (out / "results.md").read_text(), console.file.getvalue()


def get_means(changes):
    return {name: change and change["mean"] for name, change in changes.items()}


def expect_changes(size):
    return pytest.approx({mixer: mixer_size / size - 1 for mixer, mixer_size in SIZES.items()}, abs=1e-6)


@pytest.fixture
def figures(monkeypatch):
    """Records the plots' figures by function name instead of rendering them, which takes most of the time."""
    figures = {}

    def record_figure(function, *arguments):
        figures[function.__name__] = function(*arguments)
        return b""

    for name in PLOT_FUNCTIONS:
        monkeypatch.setattr(plots, name, partial(record_figure, getattr(plots, name).__wrapped__))
    return figures


@pytest.fixture
def no_plots(monkeypatch):
    for name in PLOT_FUNCTIONS:
        monkeypatch.setattr(plots, name, lambda *_: b"")


@pytest.fixture(scope="module")
def full_report(tmp_path_factory):
    out, results = tmp_path_factory.mktemp("study"), create_results()
    results["runs"] += create_runs("attention", 2.5, context_frames=0) + create_runs(
        "attention", 1.25, context_frames=1
    )
    before = copy.deepcopy(add_sweeps_and_bit_maps(results, out))
    outputs = run_report(out, results)
    assert results == before
    return out, *outputs


def test_summary_matches_constructed_rate_changes(full_report):
    _, summary, _, _ = full_report
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    for metric in ("psnr", "ms_ssim"):
        assert get_means(summary[metric]["attention"]) == expect_changes(1)
        assert get_means(summary[metric]["identity"]) == expect_changes(1.25)
        assert get_means(summary[metric]["x264"]) == expect_changes(0.5)
        # Each clip counts alike, whatever its size, and has its mixer_size better subsampling.
        assert summary[metric]["JPEG"]["attention"]["mean"] == pytest.approx((1 / 4 + 1 / 2) / 2 - 1)
    against_attention = summary["psnr"]["attention"]
    assert against_attention["attention"]["seeds"] == pytest.approx([-0.01, 0, 0.01], abs=1e-9)
    assert [change["ties"] for change in against_attention.values()] == ["a", "b", "b", "c"]
    assert get_means(summary["context"]["attention"]["changes"]) == pytest.approx(
        {"0": 0, "1": -0.5, "2": -0.6}, abs=1e-9
    )
    assert summary["sweeps"]["changes"]["shift"]["attention"]["mean"] == pytest.approx(5 / 6 - 1)
    assert summary["costs"]["mlp"]["train_seconds"] == 11


def test_report_files_and_terminal_show_results(full_report):
    out, _, markdown, terminal = full_report
    assert "| mixer | seeds | vs attention | sd | ties | vs identity | vs JPEG | vs x264 |" in markdown
    assert "| cnn+cnn+finch | 3 | -20.0% | 0.80% | a | -36.0% | -70.0% | +60.0% |" in markdown
    assert "Better than attention: cnn+cnn+finch. Tied with attention: mlp. Worse than attention: identity." in markdown
    assert "The frames of small are too small for MS-SSIM's usual window of 11 pixels. It is 9 here" in markdown
    assert max(map(len, terminal.splitlines())) <= 80
    assert "cnn+cnn+finch 3 -20.0% 0.80% a -36.0% -70.0% +60.0%" in " ".join(terminal.split())
    page = (out / "results.html").read_text()
    assert page.count('<img src="data:image/png;base64,') == 4 == page.count(" src=") and "://" not in page
    assert "A &lt;b&gt;note&lt;/b&gt;." in page
    assert all(Image.open(out / name).format == "PNG" for name in ("results.png", "sweeps.png", "bit-maps.png"))


def test_compressai_plot_tool_reads_curves(full_report):
    parse = pytest.importorskip("compressai.utils.plot.__main__").parse_json_file
    directory = full_report[0] / "compressai"
    assert {parse(file, "psnr")["name"] for file in directory.iterdir()} == {
        *SIZES,
        "JPEG 4:2:0",
        "JPEG 4:4:4",
        "x264 4:2:0",
    }
    curve = parse(directory / "mlp.json", "psnr")
    assert curve["ys"] == pytest.approx([30.03, 36.03, 42.03])
    assert curve["xs"] == pytest.approx(1.001 * 2 ** (np.array([-5.97, 0.03, 6.03]) / 6))
    assert parse(directory / "x264-420.json", "ms-ssim")["ys"] == pytest.approx(range(7, 36, 4))
    assert parse(directory / "mlp.json", "decoding_time")["ys"] == [0.1] * 3


def test_plots_contain_expected_values(tmp_path, figures):
    run_report(tmp_path, add_sweeps_and_bit_maps(create_results(), tmp_path))
    relative_rates = [line.get_ydata() for line in figures["plot_curves"].axes[2].lines]
    assert np.allclose(relative_rates, [[size - 1] * 3 for size in SIZES.values()])
    maps = {axes.get_title(): axes.images[0] for axes in figures["plot_bit_maps"].axes if axes.images}
    assert {"frame", "identity 1.250", "attention 1.000", "attention -0.250", "cnn+cnn+finch -0.450"} <= maps.keys()
    assert list(maps["attention 1.000"].get_extent()) == [0, 12, 8, 0]  # The padding's tokens are cut off.
    assert (
        maps["attention -0.250"].get_clim() == maps["cnn+cnn+finch -0.450"].get_clim() == pytest.approx((-0.45, 0.45))
    )


def test_single_rate_compares_sizes_and_shows_psnr(tmp_path, figures):
    summary, markdown, _ = run_report(tmp_path, create_results(steps=(16,)))
    assert "One rate gives no BD-rate" in markdown and "up to 0.10 dB apart" in markdown
    assert "| attention | 3 | 1.0105 | 36.09 |" in markdown
    assert get_means(summary["psnr"]["x264"]) == expect_changes(0.5)


def test_single_rate_size_is_adjusted_for_psnr(tmp_path, no_plots):
    def create_run(mixer, bpp, squared_error):
        metrics = {"bpp": bpp, "psnr": 10 * np.log10(255**2 / squared_error), "ms_ssim": None}
        return create_runs(mixer, 1, steps=(16,), seeds=(0,))[0] | metrics | {"clips": [metrics] * len(CLIPS)}

    summary, *_ = run_report(
        tmp_path, create_results() | {"runs": [create_run("attention", 1.0, 8.0), create_run("cnn", 0.99, 8.512)]}
    )
    # Three samples per pixel, each with 0.512 / 16^2 squared steps more error, at 5 bits for each.
    assert summary["psnr"]["attention"]["cnn"]["mean"] == pytest.approx(-0.01 + 0.03)


def test_single_seed_gives_no_ranking(tmp_path, no_plots):
    summary, markdown, _ = run_report(tmp_path, create_results(seeds=(1,)))
    assert get_means(summary["psnr"]["attention"]) == expect_changes(1)
    assert "at least two seeds" in markdown and "Better than" not in markdown and "| ties |" not in markdown


@pytest.mark.parametrize(
    ("absent", "reference"), [({"attention"}, "identity"), ({"attention", "identity"}, "cnn+cnn+finch")]
)
def test_reference_falls_back_without_attention(tmp_path, no_plots, absent, reference):
    results = add_sweeps_and_bit_maps(create_results(seeds=(1,)), tmp_path)
    results["runs"] = [run for run in results["runs"] if run["mixer"] not in absent]
    summary, _, _ = run_report(tmp_path, results)
    assert summary["reference"] == summary["sweeps"]["baseline"] == reference
    assert summary["psnr"][reference]["mlp"]["mean"] == pytest.approx(1.001 / SIZES[reference] - 1)


def test_seed_with_missing_rate_is_excluded(tmp_path, no_plots):
    results = create_results()
    results["runs"] += create_runs("rnn", 1, steps=(8, 16), seeds=(0,))
    del results["runs"][0]
    results["failures"] = [{"mixer": "attention", "seed": 0, "quant_step": 8, "error": "Diverged."}]
    summary, markdown, _ = run_report(tmp_path, results)
    assert len(summary["psnr"]["identity"]["attention"]["seeds"]) == 2
    assert summary["psnr"]["identity"]["rnn"] is None and "| rnn | 0 | n/a |" in markdown
    assert "some rates are missing: attention, seed 0; rnn, seed 0." in markdown and "Diverged." in markdown


def test_non_monotonic_curve_gives_caveat_and_no_mean(tmp_path, figures):
    results = create_results()
    results["runs"][-1]["clips"][1]["psnr"] = 37
    results["anchors"] = [point for point in results["anchors"] if point["name"][0] == "J" or point["psnr"] < 34]
    summary, markdown, _ = run_report(tmp_path, results)
    assert summary["psnr"]["attention"]["mlp"] is None and summary["psnr"]["attention"]["identity"]
    assert "no value for mlp, because of large, where the curve is not monotonic" in markdown
    assert not any(summary["psnr"]["x264"].values())
    assert "Against x264: no value, as the baseline spans less than 75%" in markdown


def test_clip_incomparable_for_all_mixers_is_excluded(tmp_path, figures):
    results = create_results()
    for record in results["runs"] + results["anchors"]:
        record["ms_ssim"] = None
        record["clips"][0] |= {"psnr": 100.0, "ms_ssim": None}
    summary, markdown, _ = run_report(tmp_path, results)
    assert get_means(summary["psnr"]["JPEG"]) == expect_changes(2)
    assert get_means(summary["ms_ssim"]["JPEG"]) == expect_changes(2)
    assert "the mean excludes small" in summary["caveats"]["psnr"][0]
    assert "the mean excludes small, where there is no MS-SSIM" in markdown
    assert "ms-ssim-rgb" not in json.loads((tmp_path / "compressai" / "mlp.json").read_text())["results"]


@pytest.mark.parametrize("path", ["missing.npy", "pickled.npy", "../outside.npy"])
def test_unreadable_bit_map_omits_only_its_plot(tmp_path, figures, path):
    (out := tmp_path / "out").mkdir()
    np.save(out / "pickled.npy", np.ones((4, 4), dtype=object))
    np.save(tmp_path / "outside.npy", np.ones((4, 4)))
    results = add_sweeps_and_bit_maps(create_results(seeds=(1,)), out)
    results["runs"][1]["bit_map"] = path
    assert "The bit maps or their frame cannot be read" in run_report(out, results)[1]
    assert figures.keys() == {"plot_curves", "plot_costs", "plot_sweeps"}


def test_curve_file_names_are_unique_and_safe(tmp_path, no_plots):
    names = ["../a", "..:/a", "A", "a"]
    run_report(
        tmp_path,
        create_results() | {"anchors": [], "runs": [run for name in names for run in create_runs(name, 1, seeds=(0,))]},
    )
    files = list((tmp_path / "compressai").iterdir())
    assert sorted(json.loads(file.read_text())["name"] for file in files) == names
    assert len({file.name.lower() for file in files}) == len(names)


def test_report_lists_failures_without_runs(tmp_path):
    summary, markdown, _ = run_report(
        tmp_path, create_results() | {"runs": [], "failures": [{"mixer": "cnn", "error": "Diverged."}]}
    )
    assert summary == {} and "mixer cnn: Diverged." in markdown


def test_duplicate_runs_are_rejected(tmp_path):
    with pytest.raises(UsageError, match="two runs with the same"):
        run_report(tmp_path, create_results(steps=(8, 8)))


def test_version_1_results_are_reported(tmp_path, figures):
    results = read_results(Path(__file__).parents[1] / "fixtures" / "results-v1.json")
    summary, markdown, _ = run_report(tmp_path, results)
    assert summary["reference"] == "identity" and f"| {results['runs'][0]['psnr']:.2f} |" in markdown


def create_yuv_results():
    """Estimated YUV runs on two classes. The luma of x265 is 3 dB better than a mixer's at equal YUV PSNR."""
    results = create_results(seeds=(1,)) | {"color": "yuv420"}
    results["test"] = [clip | {"name": f"{name}/{clip['name']}"} for clip, name in zip(CLIPS, "AB", strict=True)]
    results["anchors"] = [
        {"name": "x265 4:2:0", "setting": psnr, **create_point(psnr, (0.5, 0.25))} for psnr in range(17, 58, 4)
    ]
    for points, offsets in ((results["runs"], (0, 0, 0)), (results["anchors"], (3, -6, -12))):
        for record in (record for point in points for record in (point, *point["clips"])):
            record |= {f"psnr_{plane}": record["psnr"] + offset for plane, offset in zip("yuv", offsets, strict=True)}
    for run in results["runs"]:
        estimated_bytes = 1020 if run["mixer"] == "mlp" else 999
        check = {"name": "A/small", "frames": 4, "bytes": 1000, "psnr": 36.0, "estimated_psnr": 36.0}
        run |= {"is_estimate": True, "checks": [check | {"estimated_bytes": estimated_bytes}]}
    return results


def test_yuv_report_has_planes_classes_and_anchor_distance(tmp_path, figures):
    summary, markdown, _ = run_report(tmp_path, create_yuv_results())
    assert summary["psnr_yuv"]["x265"]["attention"]["mean"] == pytest.approx((2 + 4) / 2 - 1)
    for metric, factor in {"psnr_y": 2**0.5, "psnr_u": 0.5, "psnr_v": 0.25}.items():
        assert summary[metric]["x265"]["attention"]["mean"] == pytest.approx(3 * factor - 1)
    assert {name: row["attention"] for name, row in summary["classes"]["x265"].items()} == pytest.approx(
        {"A": 1, "B": 3}
    )
    assert "| B/large | +220.0% | +300.0% | +300.4% | +400.0% |" in markdown
    assert "cnn+cnn+finch needs an estimated 140.0% more bits than x265 (+60.0% to +220.0% by clip)" in markdown
    assert [axes.get_title() for axes in figures["plot_classes"].axes] == ["A", "B"]
    exported = json.loads((tmp_path / "compressai" / "x265-420.json").read_text())["results"]
    assert exported["psnr-y"][0] == 20 and exported["psnr-yuv"][0] == pytest.approx((4 * 20 + 11 + 5) / 6)


def test_estimates_are_marked_in_tables_plots_and_curve_files(tmp_path, figures):
    summary, markdown, _ = run_report(tmp_path, create_yuv_results())
    lines = markdown.splitlines()
    headers = [line for line, following in pairwise(lines) if following.startswith("| --- ")]
    assert all("(estimates)" in line for line in headers if " vs " in line or "clip" in line)
    assert "| attention (estimates) | 16 |" in markdown and "| x265 4:2:0 | 17 |" in markdown
    assert "estimated" in figures["plot_curves"].axes[0].get_xlabel()
    assert "estimated" in figures["plot_costs"].axes[0].get_ylabel()
    assert json.loads((tmp_path / "compressai" / "mlp.json").read_text())["name"] == "mlp (estimated)"
    assert summary["is_estimate"] and summary["checks"]["mlp"]["size_error"] == pytest.approx(0.02)
    assert "For mlp, an estimated size is more than 1% from that of the real files" in markdown


def test_cost_plot_and_learning_rates(tmp_path, figures):
    results = create_results(seeds=(1,))
    for run in results["runs"]:
        run |= {"parameters": 1000 * len(run["mixer"]), "learning_rate": 0.01, "mlp_width": 96}
    trials = [{"learning_rate": rate, "loss": loss} for rate, loss in ((0.005, 2.5), (0.01, 2.25), (0.02, None))]
    chosen = {"mlp": 0.01, "identity": 0.005}
    results["learning_rate_search"] = {name: {"learning_rate": chosen[name], "trials": trials} for name in chosen}
    _, markdown, _ = run_report(tmp_path, results)
    assert "| mlp | 3,000 | 96 | 50 | 0.01 |" in markdown and "| mlp | 0.01 | 2.5 | 2.25 | diverged |" in markdown
    assert "The choice for identity is at an end of the range" in markdown
    best_points = [axes.lines[1].get_xydata()[0] for axes in figures["plot_costs"].axes]
    assert np.allclose(best_points, [(13_000, -0.2), (50, -0.2), (1000 * 4.0 / 40, -0.2)])


@pytest.mark.parametrize(
    ("published_frames", "expected"), [((10, 30), (2 + 4) / 2 - 1), ((10, 600), 1), ((None, 30), 3)]
)
def test_overlay_is_compared_only_on_clips_with_equal_frames(tmp_path, figures, published_frames, expected):
    points = [create_point(psnr, (0.5, 0.25)) for psnr in range(24, 50, 4)]
    sequences = [
        frames and {"frames": frames, "points": [point["clips"][index] for point in points]}
        for index, frames in enumerate(published_frames)
    ]
    overlays = [{"name": "vtm", "sequences": sequences, "notes": []}, {"name": "ssf", "points": points, "notes": []}]
    summary, markdown, _ = run_report(tmp_path, create_results(seeds=(1,)) | {"overlays": overlays})
    assert summary["psnr"]["vtm"]["attention"]["mean"] == pytest.approx(expected)
    assert summary["psnr"]["ssf"]["attention"]["mean"] == pytest.approx(1 / points[3]["bpp"] - 1)
    assert ("the overlay covers 600 frames, not 30" in markdown) == (600 in published_frames)
    figure = figures["plot_curves" if all(published_frames) else "plot_classes"]
    assert "vtm" in [text.get_text() for text in figure.legends[0].texts]


def test_compressai_curves_weight_clips_equally(tmp_path, no_plots):
    runs = [run | create_point(run["psnr"], (1, 3)) for run in create_runs("cnn", 1, seeds=(0,))]
    points = [{"bpp": 2 * 2 ** ((psnr - 36) / 6), "psnr": psnr} for psnr in range(24, 50, 4)]
    overlay = {"name": "ssf", "points": points, "notes": [], "warnings": ["Other clips."]}
    summary, markdown, _ = run_report(tmp_path, {"test": CLIPS, "runs": runs, "overlays": [overlay]})
    assert summary["psnr"]["ssf"]["cnn"]["mean"] == pytest.approx(0, abs=1e-9) and "ssf: Other clips." in markdown
    exported = json.loads((tmp_path / "compressai" / "cnn.json").read_text())["results"]
    assert exported["bpp"] == pytest.approx([2 * 2 ** ((psnr - 36) / 6) for psnr in exported["psnr-rgb"]])


def test_lossless_plane_of_anchor_gives_warning(tmp_path, no_plots):
    results = create_results(seeds=(1,))
    results["anchors"][-1]["clips"][1]["identical_planes"] = 1
    assert "Some frames of large have a plane" in run_report(tmp_path, results)[1]


@pytest.mark.parametrize(
    ("name", "width", "expected"),
    [
        ("Beauty_1920x1080_120fps_420_8bit_YUV.yuv", 1920, "UVG"),
        ("videoSRC07_1920x1080_25.yuv", 1920, "MCL-JCV"),
        ("RaceHorses_832x480_30.yuv", 832, "HEVC C"),
        ("RaceHorses_416x240_30.yuv", 416, "HEVC D"),
        ("screen/Johnny_1280x720_60.yuv", 1280, "screen"),
        ("00001/0266", 448, "other"),
        ("beautyful.mp4", 64, "other"),
        ("traffic_cam_2.mp4", 1920, "other"),
        ("ReadySteadyGo_1080p.y4m", 1920, "UVG"),
    ],
)
def test_classify_clip(name, width, expected):
    assert classify_clip({"name": name, "width": width}) == expected


@pytest.mark.parametrize("version", [2, 3])
def test_stored_results_give_their_stored_summary(tmp_path, no_plots, version):
    results = read_results(Path(__file__).parents[1] / "fixtures" / f"results-atem-v{version}.json")
    summary, markdown, _ = run_report(tmp_path, results)
    assert summary["is_estimate"] == (version == 3) == ("as a mean over frames" in markdown)
    for baseline, changes in results["summary"]["psnr"].items():
        assert get_means(summary["psnr"][baseline]) == pytest.approx(get_means(changes))

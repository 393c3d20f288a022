import numpy as np
import pytest
import skimage.data
import torch
from pytorch_msssim import ms_ssim
from skimage.metrics import peak_signal_noise_ratio

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.metrics import QualityMeter, pool_metrics
from tokenmixers.experiments.atem.ms_ssim import select_ms_ssim_window
from tokenmixers.experiments.video.finding import read_frames
from tokenmixers.utils.video import merge_planes

IMAGE = torch.from_numpy(skimage.data.astronaut())


def create_pairs(count, height, width):
    """Original and distorted frames, with increasing distortion."""
    frames = [IMAGE[8 * index :, 100:][:height, :width] for index in range(count)]
    return [(frame, frame // (4 + 5 * index) * (4 + 5 * index)) for index, frame in enumerate(frames)]


def measure_pairs(frames, size=1000, color="rgb"):
    meter = QualityMeter(color)
    for original, decoded in frames:
        meter.add_frame(original, decoded)
    return meter.compute_metrics(size)


@pytest.mark.parametrize(("height", "width", "window"), [(161, 170, 11), (144, 176, 9), (64, 33, 3)])
def test_metrics_match_reference_libraries(height, width, window):
    frames = create_pairs(7, height, width)
    originals, decoded = map(torch.stack, zip(*frames, strict=True))
    similarities = [
        ms_ssim(*(frame.permute(2, 0, 1)[None].double() for frame in pair), win_size=window) for pair in frames
    ]
    mean_psnr = np.mean([peak_signal_noise_ratio(*(frame.numpy() for frame in pair)) for pair in frames])
    assert measure_pairs(frames) == {
        "frames": 7,
        "identical_planes": 0,
        "psnr": pytest.approx(mean_psnr),
        "psnr_rgb": pytest.approx(mean_psnr),
        "bytes": 1000,
        "pixels": 7 * height * width,
        "bpp": 8000 / (7 * height * width),
        "psnr_pooled": pytest.approx(peak_signal_noise_ratio(originals.numpy(), decoded.numpy())),
        "ms_ssim": pytest.approx(float(sum(similarities)) / 7, abs=1e-5),
    }


@pytest.mark.parametrize("bit_depth", [8, 10])
def test_yuv_metrics_match_compressai_on_the_same_files(tmp_path, bit_depth):
    benchmark = pytest.importorskip("compressai.utils.video.bench.__main__")
    generator, peak, size = np.random.default_rng(0), 2**bit_depth - 1, (162, 176)
    dtype, image = "u1" if bit_depth == 8 else "<u2", IMAGE.numpy() * (peak / 255)
    originals, decoded = [], []
    for index, noise in enumerate((1, 9)):  # Unequal errors separate the mean PSNR from the PSNR of the mean error.
        crop = image[8 * index :, 150:][: size[0], : size[1]]
        planes = [crop[..., 1], peak / 4 + crop[::2, ::2, 2] / 2, peak / 4 + crop[::2, ::2, 0] / 2]
        originals.append([plane.round() for plane in planes])
        errors = [generator.normal(0, noise * (1 + number), plane.shape) for number, plane in enumerate(planes)]
        decoded.append([(plane + error).round().clip(0, peak) for plane, error in zip(planes, errors, strict=True)])
    paths = [tmp_path / f"{name}_176x162_25fps_420_{bit_depth}bit.yuv" for name in ("original", "decoded")]
    for path, frames in zip(paths, (originals, decoded), strict=True):
        path.write_bytes(b"".join(plane.astype(dtype).tobytes() for frame in frames for plane in frame))

    metrics = measure_pairs(zip(*(read_frames(path, "yuv420") for path in paths), strict=True), color="yuv420")

    pairs = [[torch.tensor(plane).float() for plane in frame] for frame in originals + decoded]
    frame_results = [
        benchmark.compute_metrics_for_frame(pairs[index], pairs[index + 2], bit_depth) for index in range(2)
    ]
    expected = {
        name: np.mean([10 * np.log10(peak**2 / float(result[f"mse-{name}"])) for result in frame_results])
        for name in ("y", "u", "v", "rgb")
    }
    expected["yuv"] = (6 * expected["y"] + expected["u"] + expected["v"]) / 8
    assert {name: metrics[f"psnr_{name}"] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert metrics["psnr"] == metrics["psnr_yuv"]
    sequence_result = benchmark.evaluate(*paths, paths[0])  # It reads the files itself, and pools each plane's errors.
    pooled_error = np.average([10 ** (-sequence_result[f"psnr-{name}"] / 10) for name in "yuv"], weights=(4, 1, 1))
    assert metrics["psnr_pooled"] == pytest.approx(-10 * np.log10(pooled_error), abs=1e-3)
    similarities = [
        weight * ms_ssim(first[None, None].double(), second[None, None].double(), peak, win_size=window)
        for index in range(2)
        for first, second, weight, window in zip(pairs[index], pairs[index + 2], (6, 1, 1), (11, 5, 5), strict=True)
    ]
    assert metrics["ms_ssim"] == pytest.approx(float(sum(similarities)) / 16, abs=1e-5)


def test_rgb_psnr_of_a_yuv_clip_follows_its_conversion():
    luma, chroma = torch.full((4, 4), 128, dtype=torch.uint8), torch.full((2, 2), 128, dtype=torch.uint8)
    stripe = torch.tensor([[128, 158]] * 2, dtype=torch.uint8)
    clip = Clip("clip", 1, 4, 4, list, color="yuv420", rgb_conversion="dcvc")
    meter = QualityMeter.from_clip(clip)
    meter.add_frame(merge_planes(luma, chroma, chroma), merge_planes(luma, stripe, chroma))
    # With aligned corners, U is 128, 138, 148 and 158 along a row. BT.709 weights it by -0.1873 in G and 1.8556 in B.
    u = np.array([128, 138, 148, 158]) - 127.5
    green, blue = np.round(128 - 0.1873 * u - 0.4681 / 2), np.round(128 + 1.8556 * u)
    squared_error = np.mean([0 * u, (green - green[0]) ** 2, (blue - blue[0]) ** 2])
    assert meter.compute_metrics(0)["psnr_rgb"] == pytest.approx(10 * np.log10(255**2 / squared_error))


def test_identical_planes_are_capped_and_counted():
    luma, chroma = torch.full((3, 5), 400, dtype=torch.int16), torch.full((2, 3), 512, dtype=torch.int16)
    pair = merge_planes(luma, chroma, chroma), merge_planes(luma + 1, chroma, chroma)
    metrics = measure_pairs([pair], color="yuv420")
    assert (metrics["psnr_u"], metrics["psnr_v"], metrics["identical_planes"]) == (100, 100, 2)
    assert metrics["psnr_y"] == pytest.approx(20 * np.log10(1023))


def test_records_without_frame_means_are_pooled_by_squared_error():
    clips = create_pairs(1, 100, 80), create_pairs(4, 40, 50)
    records = [
        {"bytes": 10, "pixels": metrics["pixels"], "psnr": metrics["psnr_pooled"], "ms_ssim": None}
        for metrics in map(measure_pairs, clips)
    ]
    originals, decoded = (
        np.concatenate([frame.flatten() for frame in side]) for side in zip(*clips[0], *clips[1], strict=True)
    )
    pooled = pool_metrics(records)
    assert pooled["psnr"] == pytest.approx(peak_signal_noise_ratio(originals, decoded)) and "psnr_rgb" not in pooled


def test_ms_ssim_window_depends_on_shorter_side():
    assert [select_ms_ssim_window(500, size) for size in (1, 32, 33, 64, 65, 160, 161)] == [None, None, 3, 3, 5, 9, 11]


@pytest.mark.parametrize("color", ["rgb", "yuv420"])
def test_pooled_metrics_equal_joint_measurement(color):
    clips = create_pairs(1, 100, 80), create_pairs(4, 66, 70)
    assert pool_metrics([measure_pairs(clip, color=color) for clip in clips]) == pytest.approx(
        measure_pairs(clips[0] + clips[1], 2000, color)
    )


def test_small_frames_have_psnr_but_no_ms_ssim():
    small, large = measure_pairs(create_pairs(2, 1, 1)), measure_pairs(create_pairs(1, 40, 40))
    assert small["ms_ssim"] is None and small["psnr"] > 30
    assert pool_metrics([large, small])["ms_ssim"] is None


def test_psnr_is_finite_at_extremes():
    black = torch.zeros(20, 1000, 3, dtype=torch.uint8)
    assert measure_pairs([(black, black)])["psnr"] == 100
    assert measure_pairs([(black, black + 255)])["psnr"] == 0


def test_add_frame_copies_its_inputs():
    ((original, decoded),) = frames = create_pairs(1, 40, 40)
    expected, meter = measure_pairs(frames), QualityMeter()
    meter.add_frame(original, decoded)
    decoded.zero_()
    assert meter.compute_metrics(1000) == expected


@pytest.mark.parametrize("decoded", [IMAGE[:1], IMAGE.float()])
def test_add_frame_rejects_mismatched_frames(decoded):
    with pytest.raises(UsageError, match="two uint8 frames of one shape"):
        QualityMeter().add_frame(IMAGE, decoded)


def test_compute_metrics_rejects_empty_meter():
    with pytest.raises(UsageError, match="no frames"):
        QualityMeter().compute_metrics(0)

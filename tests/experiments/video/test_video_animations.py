from fractions import Fraction

import numpy as np
import pytest
from PIL import ExifTags, Image, TiffImagePlugin, features

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.finding import find_videos, open_video, read_frames

EXTENSIONS = ["gif", "png", "apng", "webp", "tif", "avif"]
FRAMES = np.zeros((4, 16, 24, 3), np.uint8)
for frame_index in range(4):
    FRAMES[frame_index, :, : 6 * frame_index] = 200


def save_animation(path, **options):
    if path.suffix == ".avif" and "avif" not in features.get_supported_modules():
        pytest.skip("This Pillow cannot write AVIF.")
    first_image, *other_images = map(Image.fromarray, FRAMES)
    options = {"duration": [100, 200, 50, 650], "lossless": True, "quality": 100} | options
    if path.suffix == ".tif":
        options = {}
    first_image.save(path, save_all=True, append_images=other_images, **options)
    return path


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_animation_yields_all_frames_and_durations(tmp_path, extension):
    video = open_video(save_animation(tmp_path / f"a.{extension}"))
    assert video.frame_size == (16, 24)
    assert np.array_equal(list(video.frames()), FRAMES)
    assert np.array_equal(list(video.frames([1, 3])), FRAMES[[1, 3]])
    assert len(list(video.read_thumbnails())) == 4
    expected_timing = (25, ()) if extension == "tif" else (Fraction(4), (2, 4, 1, 13))
    assert (video.frame_rate, video.playback.frame_durations) == expected_timing


@pytest.mark.parametrize(("extension", "wrong_extension"), [("webp", "gif"), ("gif", "jpg"), ("avif", "webp")])
def test_format_is_detected_from_content(tmp_path, extension, wrong_extension):
    path = save_animation(tmp_path / f"a.{extension}").rename(tmp_path / f"a.{wrong_extension}")
    assert np.array_equal(list(read_frames(path)), FRAMES)


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_truncated_animation_is_rejected(tmp_path, extension):
    path = save_animation(tmp_path / f"a.{extension}")
    data = path.read_bytes()
    for percent in range(10, 100, 7):
        path.write_bytes(data[: len(data) * percent // 100])
        with pytest.raises(UsageError, match=path.name):
            list(read_frames(path))


@pytest.mark.filterwarnings("error")
def test_find_videos_lists_each_animation(tmp_path):
    names = ["cat.png", "clip1.webp", "clip2.webp", "dog.avif", "stack.tif"]
    for name in names:
        save_animation(tmp_path / name)
    for number in (1, 2):
        Image.fromarray(FRAMES[0]).save(tmp_path / f"frame{number}.png")
    lengths = {name: len(list(opener().frames())) for name, opener in find_videos(tmp_path, "train").items()}
    assert lengths == {tmp_path.name: 2} | dict.fromkeys(names, 4)


def test_animation_inside_sequence_is_rejected(tmp_path):
    Image.fromarray(FRAMES[0]).save(tmp_path / "1.png")
    save_animation(tmp_path / "2.png")
    with pytest.raises(UsageError, match=r"2\.png is an animation of 4 frames"):
        list(read_frames(tmp_path))


def test_reduced_resolution_tiff_page_is_skipped(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for pixels, subfile_type in ((FRAMES[1], 0), (FRAMES[1, ::4, ::4], 1), (FRAMES[2], 0)):
            Image.fromarray(pixels).save(file, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: subfile_type})
            file.newFrame()
    assert np.array_equal(list(read_frames(tmp_path / "a.tif")), FRAMES[1:3])

import numpy as np
import pytest
from PIL import ExifTags, Image

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.finding import find_videos, open_video, read_frames


def save_frames(directory, *names, size=(6, 4)):
    """Flat gray frames, each as bright as ten times its index in `names`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        Image.new("RGB", size, (10 * index,) * 3).save(directory / name)


def test_invalid_frame_raises_only_when_selected(tmp_path):
    save_frames(tmp_path, "1.png", "2.png", "3.png", "4.png")
    save_frames(tmp_path, "2.png", size=(5, 4))
    (tmp_path / "3.png").write_bytes((tmp_path / "3.png").read_bytes()[:45])
    source = open_video(tmp_path)
    assert [int(frame.max()) for frame in source.frames([0, 3])] == [0, 30]
    with pytest.raises(UsageError, match=r"changes its frame size: 2\.png is 5x4, and the first frame is 6x4"):
        list(source.frames())
    with pytest.raises(UsageError, match=r"Cannot read the image .*3\.png"):
        list(source.frames([2]))


@pytest.mark.parametrize("mode", ["L", "LA", "1", "P", "P with alpha", "RGBA", "16 bits", "16-bit PGM"])
def test_image_modes_convert_to_8_bit_rgb(tmp_path, mode):
    color = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    gray = (color[..., 0] > 127) * np.uint8(255) if mode == "1" else color[..., 0]
    if mode.startswith("P"):
        image = Image.fromarray(color).quantize()
    elif mode.startswith("16"):
        image = Image.fromarray(gray * np.uint16(257))
    else:
        image = Image.fromarray(color if mode == "RGBA" else gray).convert(mode)
    if mode.endswith("A"):
        image.putalpha(7)
    options = {"transparency": bytes(range(24))} if mode == "P with alpha" else {}
    image.save(tmp_path / ("1.pgm" if "PGM" in mode else "1.png"), **options)
    assert np.array_equal(next(read_frames(tmp_path)), color if mode[0] in "PR" else np.dstack([gray] * 3))


@pytest.mark.parametrize("extension", ["png", "jpg", "tif", "webp"])
def test_exif_rotation_is_applied(tmp_path, extension):
    pixels = np.zeros((8, 16, 3), np.uint8)
    pixels[:, :8] = 200
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save(tmp_path / f"1.{extension}", exif=exif, lossless=True)
    assert open_video(tmp_path).frame_size == (16, 8)
    assert np.array_equal(next(read_frames(tmp_path)), np.rot90(pixels, -1))


def test_find_videos_searches_nested_directories(tmp_path, write_video):
    for name in ("clip10.MKV", "Clip9.mkv", "deep/c.Mp4", ".trash/d.mkv", "__MACOSX/e.mkv"):
        write_video(tmp_path / name)
    save_frames(tmp_path, "cover.png", "clip10.jpg", "Clip9.jpg")
    save_frames(tmp_path / "deep/er/shot.mp4", "1.png", "2.png")
    save_frames(tmp_path / "art", "poster1.png")
    (tmp_path / "deep/raw_2x2.YUV").write_bytes(bytes([128] * 18))
    (tmp_path / "deep/back").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / "deep/er")
    for name in ("notes.txt", "._a.mkv"):
        (tmp_path / name).write_text("stray")
    with pytest.warns(UserWarning, match=r"Skipped 4 image.*Clip9\.jpg.*poster1\.png.*clip10\.jpg and 1 more"):
        openers = find_videos(tmp_path, "train")
    lengths = [(name, len(list(opener().frames()))) for name, opener in openers.items()]
    assert lengths == [
        ("Clip9.mkv", 4),
        ("clip10.MKV", 4),
        ("deep/c.Mp4", 4),
        ("deep/er/shot.mp4", 2),
        ("deep/raw_2x2.YUV", 3),
        ("linked/shot.mp4", 2),
    ]


@pytest.fixture
def vimeo_root(tmp_path):
    for clip in ("00001/0001", "00001/0002", "00001/0266", "00002/0001"):
        save_frames(tmp_path / "sequences" / clip, "im1.png", "im2.png", "im3.png")
    (tmp_path / "tri_trainlist.txt").write_bytes(b"\xef\xbb\xbf00001/0001\r\n\r\n 00002\\0001 \r\n00001/0001/\r\n\r\n")
    (tmp_path / "tri_testlist.txt").write_text("00001/0266")
    return tmp_path


def test_vimeo_lists_select_the_split(vimeo_root):
    assert list(find_videos(vimeo_root, "train")) == ["00001/0001", "00002/0001"]
    assert (
        list(find_videos(vimeo_root, "test"))
        == list(find_videos(vimeo_root / "tri_testlist.txt", "train"))
        == ["00001/0266"]
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tri_trainlist.txt", b"00001/0001\n00009/0001", "line 2: '00009/0001' is not a directory"),
        ("tri_trainlist.txt", b"\n", "lists no clips"),
        ("tri_trainlist.txt", "00001/0001".encode("utf-16"), "as UTF-8"),
        ("tri_trainlist.txt", None, "no train lists"),
        ("sep_trainlist.txt", b"00001/0001", "2 train lists"),
        ("sequences/00002/0001/im3.png", None, "0001 is missing frames"),
    ],
)
def test_invalid_vimeo_dataset_is_rejected(vimeo_root, name, content, message):
    if content is None:
        (vimeo_root / name).unlink()
    else:
        (vimeo_root / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        find_videos(vimeo_root, "train")

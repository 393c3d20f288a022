import random
from datetime import datetime, timedelta

import pytest
from PIL import Image

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.finding import find_videos, open_video, read_frames
from tokenmixers.experiments.video.frame_names import order_frames


def save_frames(directory, names, size=(6, 4)):
    """Each frame's samples equal its index in `names`."""
    for index, name in enumerate(names):
        Image.new("RGB", size, (index,) * 3).save(directory / name)


def read_indices(directory):
    return [int(frame[0, 0, 0]) for frame in read_frames(directory)]


def split_names(text):
    return [stem if stem.lower().endswith(("png", "bmp", "tif", "jpg")) else f"{stem}.png" for stem in text.split("|")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "stems",
    [
        "frame8|Frame9.PNG|FRAME10.bmp|frame11.Tif",
        "0000|0005|0010",
        "0|33|67|100",
        "000000|100000|200000",
        "000000|200000",
        "take2_9_1920x1080|take2_10_1920x1080|take2_11_1920x1080",
        "v1_1|v1_2|v2_3|v2_4",
        "33ms_1|70ms_2|190ms_3",
        "f1|f2|f3|f4_edited",
        "f1|f2_v2|f3_v2",
        # decimal numbers
        "1736332800.0412345|1736332800.08123|1736332800.1212342|1736332800.16",
        "1305031102.175304|1305031102.211214|1305031103.011215",
        "1736332800_999|1736332801_40|1736332801_120",
        "t_0.92|t_0.96|t_1.00",
        "t_0,25|t_0,5|t_0,9",
        "5.04|5.08|5.12|5.2",
        "1s|1.25s|1.5s|1.75s|2s",
        "shot1.8|shot1.9|shot1.10|shot1.11",
        "plate2.0099|plate2.0100|plate2.0101",
        # copy suffixes
        "shot|shot (2)|shot (3)",
        "shot|shot(1)",
        "shot|shot copy|shot copy 2",
        "shot|shot copy",
        "shot|shot - Copy|shot - Copy (2)",
        "IMG_0042|IMG_0042 2|IMG_0042 3",
        "shot (9)|shot (10)|shot (11)",
        # clocks
        "VID_20250301_095959|VID_20250301_100000|VID_20250301_100007",
        "PXL_20251231_235959900|PXL_20260101_000000050",
        "cam_10-00-58|cam_10-00-59|cam_10-01-00",
        "cam_23-59-58|cam_23-59-59|cam_00-00-03",
        "cam_01_23_59_59|cam_01_00_00_00",
        "235959|000000",
        "095958|095959|100000",
        "0m58s|0m59s|1m00s",
        "10-00-59.25|10-00-59.5|10-01-00",
        "00_00_59_23|00_00_59_24|00_01_00_00",
        "10-00-59|10-00-59 (2)|10-01-00",
        "Screenshot 2025-03-01 at 11.59.59 AM|Screenshot 2025-03-01 at 12.00.04 PM|Screenshot 2025-03-01 at 1.00.00 PM",
        "31-12-2024_23-59-59|01-01-2025_00-00-00",
        "31122024235959|01012025000007|01012025000009",
        "241231_235959|250101_000007|250101_000009",
        "00-00-11|00-00-21|00-00-26",
        "20250101_000000_980|20250101_000001_020|20250101_000001_060",
        "59m58s|59m59s|00m00s",
        "35m10s|45m10s|55m10s|05m10s|15m10s",
        "2025-02-27|2025-02-28|2025-03-01",
    ],
)
def test_frames_are_read_in_chronological_order(tmp_path, stems):
    names = split_names(stems)
    save_frames(tmp_path, names)
    assert read_indices(tmp_path) == list(range(len(names)))


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y%m%d_%H%M%S",
        "cam2_%Y-%m-%dT%H-%M-%S",
        "%y%m%d%H%M%S",
        "cam1_%H-%M-%S",
        "cam1_%H_%M_%S",
        "%H%M%S",
        "%Hh%Mm%Ss",
    ],
)
def test_clock_names_are_ordered_across_rollovers(pattern):
    rng = random.Random(0)
    for _ in range(60):
        step, frame_count = timedelta(seconds=rng.choice([1, 2, 7, 60])), rng.randint(2, 20)
        rollover = datetime(2025, 1, 1) + timedelta(hours=rng.choice([0, 1, 12, 24, 59 * 24]))
        start = rollover - step * rng.randrange(frame_count)
        names = tuple(f"{start + step * index:{pattern}}.png" for index in range(frame_count))
        assert order_frames(frozenset(names)) == names


def test_float_names_are_ordered_by_value():
    rng = random.Random(0)
    for _ in range(200):
        start, frame_rate = rng.choice([0, 3, 1736332800]), rng.choice([4, 10, 24, 25, 29.97, 60])
        names = tuple(f"t{start + index / frame_rate}.png" for index in range(rng.randint(2, 40)))
        assert order_frames(frozenset(names)) == names


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        ("1|2|4", r"missing a frame between 2\.png and 4\.png"),
        ("im1|im3|im4", r"missing a frame between im1\.png and im3\.png"),
        ("000057|000058|000061", "missing a frame between 000058"),
        ("20250301_000001|20250301_000002|20250301_000004", "missing a frame"),
        ("plate2.0001|plate2.0002|plate2.0004", "missing a frame"),
        ("shot|shot (3)|shot (4)", r"missing a frame between shot\.png and shot \(3\)"),
        ("1|1.jpg|2|2.jpg", "more than one sequence"),
        ("1736332800|1736332800.jpg", "more than one sequence"),
        ("v1_1|v1_2|v2_1|v2_2", "more than one sequence"),
        ("cam1_1736332800|cam2_1736332801|cam1_1736332802", "more than one sequence"),
        ("10-00-59_cam1|10-00-59_cam2|10-01-00_cam1|10-01-00_cam2", "more than one sequence"),
        ("f1|f2|f2_edited|f3", r"more than one sequence of frames \(f2\.png, f2_edited\.png\)"),
        ("left1|left2|right1|right2", r"do not belong to one sequence \(left1\.png, right1\.png\)"),
        ("f1|f2|f3|last", r"do not belong to one sequence \(f1\.png, last\.png\)"),
        ("1.8|1.9|1.11", r"ambiguous frame order: 1\.11\.png precedes 1\.8\.png"),
        ("01-02-2025|02-01-2025", "ambiguous frame order: the dates"),
        ("VID_20250301_095959_0001|VID_20250301_095959_0002|VID_20250302_101010_0001", "more than one sequence"),
        ("20250301_095959_01|20250301_095959_02|20250301_095959_07|20250301_100000_08", "missing a frame"),
        ("t_-0.2|t_-0.1", "may be negative"),
        ("f_0.8|f_0.9|f_0.10|f_0.11|f_1.0", "ambiguous frame order"),
        ("235937|000053", "ambiguous frame order: .* crosses midnight"),
        ("20-00-00|23-00-00|03-00-00", "ambiguous frame order: .* crosses midnight"),
        ("cat|dog1", r"form no sequence: cat\.png, dog1\.png"),
    ],
)
def test_incomplete_or_ambiguous_sequence_is_rejected(tmp_path, stems, message):
    save_frames(tmp_path, split_names(stems))
    with pytest.raises(UsageError, match=message):
        open_video(tmp_path)


@pytest.mark.parametrize(
    ("names", "size"),
    [
        (["frame.png"], (2, 2)),
        (["small_1.png", "small_2.png"], (2, 2)),
        (["Cover.jpg"], (6, 4)),
        (["frame4.tga"], (6, 4)),
    ],
)
def test_non_frame_image_is_skipped_with_warning(tmp_path, names, size):
    save_frames(tmp_path, split_names("frame1|frame2|frame3"))
    save_frames(tmp_path, names, size)
    for name in ("Thumbs.db", ".DS_Store", "._frame1.png", "notes1.txt"):
        (tmp_path / name).write_text("not an image")
    with pytest.warns(UserWarning, match=f"Skipped {len(names)} image.*{names[0]}"):
        assert read_indices(tmp_path) == [0, 1, 2]
    with pytest.warns(UserWarning, match=f"Skipped {len(names)} image.*{names[0]}"):
        assert [opener().length for opener in find_videos(tmp_path, "test").values()] == [3]


def test_frame_with_same_stem_as_video_is_kept(tmp_path, write_video):
    save_frames(tmp_path, split_names("1|2|3"))
    write_video(tmp_path / "1.mkv")
    assert read_indices(tmp_path) == [0, 1, 2]

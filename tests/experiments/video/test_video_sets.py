import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from rich.progress import Progress

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem import data
from tokenmixers.experiments.video import writing
from tokenmixers.experiments.video.finding import read_frames

OVERLAP_MESSAGE = "in both the training and the test set"


def load_clips(train, test, **options):
    return data.load_videos(train, test, Progress(disable=True), **options)


def save_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    writing.write_video(path, torch.from_numpy(np.array(frames)), Fraction(25))
    return path


def create_noise(seed, length=4, size=(20, 24)):
    return np.random.default_rng(seed).integers(256, size=(length, *size, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def bikes(real_clips):
    return np.stack([frame[::4, ::4].clone() for frame in read_frames(real_clips / "bikes.mp4")])


@pytest.mark.parametrize("name", ["a.mkv", "a.y4m", "a_24x20_444_12bit.yuv", "frames"])
def test_clips_yield_frames_for_each_source_type(tmp_path, name):
    train, test = (
        save_video(tmp_path / "train" / name, create_noise(0, 6)),
        save_video(tmp_path / "test" / name, create_noise(1, 6)),
    )
    (train_clip,), (test_clip,) = load_clips(train, test.parent, test_frames=4)
    assert train_clip.to_record() == {"name": name, "frames": 6, "width": 24, "height": 20}
    assert np.array_equal(list(train_clip.read_frames([1, 4, 5])), create_noise(0, 6)[[1, 4, 5]])
    assert np.array_equal(list(test_clip.read_frames([2])), create_noise(1, 6)[[2]])
    assert np.array_equal(list(test_clip.frames()), create_noise(1, 6)[:4])


@pytest.mark.parametrize(("max_size", "factor"), [(25, 1), (24, 2), (12, 2), (11, 3), (5, 5)])
def test_test_clips_are_downscaled_by_smallest_factor(tmp_path, max_size, factor):
    frames = create_noise(1, size=(25, 19))
    (train_clip,), (clip,) = load_clips(
        save_video(tmp_path / "a.mkv", create_noise(0)), save_video(tmp_path / "b.mkv", frames), test_side=max_size
    )
    height, width = 25 // factor, 19 // factor
    boxes = frames[:, : height * factor, : width * factor].reshape(4, height, factor, width, factor, 3)
    assert (clip.height, clip.width, train_clip.width) == (height, width, 24)
    assert np.array_equal(list(clip.frames()), np.floor(boxes.mean(axis=(2, 4)) + 0.5))


def test_frame_cache_is_bounded_and_returns_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "CACHE_BYTES", create_noise(0).nbytes * 3 // 2)
    paths = [
        save_video(tmp_path / name, create_noise(seed))
        for seed, name in enumerate(["a.mkv", "test/b.mkv", "test/c.mkv"])
    ]
    (train_clip,), (cached, streamed) = load_clips(paths[0], tmp_path / "test")
    for clip in (train_clip, cached, streamed):
        for first, second in zip(clip.frames(), clip.frames(), strict=True):
            first.zero_()
            assert second.any()
    for path in paths:
        save_video(path, create_noise(9, length=2))
    assert np.array_equal(list(cached.frames()), create_noise(1))
    for clip in (train_clip, streamed):
        with pytest.raises(UsageError, match="has changed since it was checked"):
            list(clip.frames())


@pytest.mark.parametrize("name", ["a.mov", "a_24x20.yuv", "frames"])
def test_fingerprint_depends_on_content_and_not_path(tmp_path, name):
    def compute_fingerprint(directory):
        return load_clips(tmp_path / directory, tmp_path / "test.mkv")[0][0].fingerprint

    changed = create_noise(0)
    changed[2, 5:9, 5:9] = 0
    for path, frames in (("test.mkv", create_noise(1)), (f"one/{name}", create_noise(0)), (f"changed/{name}", changed)):
        save_video(tmp_path / path, frames)
    shutil.copytree(tmp_path / "one", tmp_path / "moved", copy_function=shutil.copy)
    assert compute_fingerprint("one") == compute_fingerprint("moved") != compute_fingerprint("changed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_frames": 5}, r"a\.mkv has 4 frame\(s\) but needs at least 5"),
        ({"test_frames": 0}, "test_frames must be"),
        ({"test_side": 3}, "too narrow"),
    ],
)
def test_load_videos_rejects_invalid_limits(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        load_clips(
            save_video(tmp_path / "a.mkv", create_noise(0)),
            save_video(tmp_path / "b.mkv", create_noise(1, size=(2, 40))),
            **options,
        )


def test_identical_black_videos_are_rejected(tmp_path):
    black = save_video(tmp_path / "train/black.mkv", 0 * create_noise(0))
    with pytest.raises(UsageError, match=rf"black\.mkv is {OVERLAP_MESSAGE}"):
        load_clips(black.parent, black)
    with pytest.raises(UsageError, match=rf"{OVERLAP_MESSAGE}: black\.mkv and copy\.mkv"):
        load_clips(black, shutil.copy(black, tmp_path / "copy.mkv"))


@pytest.mark.parametrize("case", ["frames", "smaller", "gif", "excerpt", "still", "harsh", "noise"])
def test_reencoded_duplicate_is_rejected_in_either_set(tmp_path, video_encoder, real_clips, carphone, case):
    original = save_video(
        tmp_path / "a.y4m", {"still": carphone[[0] * 4], "noise": create_noise(0)}.get(case, carphone)
    )
    copy = {
        "frames": lambda: save_video(tmp_path / "b", carphone[:6]),
        "smaller": lambda: video_encoder(tmp_path / "b.mp4", carphone, size=(54, 96)),
        "gif": lambda: video_encoder(tmp_path / "b.gif", carphone, "gif", "rgb8"),
        "excerpt": lambda: video_encoder(tmp_path / "b.avi", carphone[12:20], "mpeg4"),
        "still": lambda: video_encoder(tmp_path / "b.mp4", carphone[[0] * 4]),
        "harsh": lambda: real_clips / "carphone_distorted.mp4",
        "noise": lambda: video_encoder(tmp_path / "b.mp4", create_noise(0)),
    }[case]()
    for train, test in ((original, copy), (copy, original)):
        with pytest.raises(UsageError, match=f"{OVERLAP_MESSAGE}: {train.name} and {test.name}"):
            load_clips(train, test)


def test_duplicate_is_detected_in_subsampled_training_set(tmp_path, monkeypatch, video_encoder, bikes):
    monkeypatch.setattr(data, "SAMPLED_PIXELS", 5_000_000)
    with pytest.raises(UsageError, match=OVERLAP_MESSAGE):
        load_clips(save_video(tmp_path / "a.y4m", bikes), video_encoder(tmp_path / "b.mp4", bikes[90:150]))


@pytest.mark.parametrize("case", ["shots", "one shot", "black frames", "title card", "fixed camera"])
def test_distinct_clips_are_accepted(tmp_path, carphone, bikes, case):
    one, other = bikes[:8], bikes[200:208]
    takes = np.stack([one[[0] * 8]] * 2)
    for index in range(8):
        takes[0, index, 10:22, 12 * index : 12 * index + 12] = takes[1, index, 45:57, 12 * index : 12 * index + 12] = 0
    train, test = {
        "shots": (bikes[:140], bikes[140:]),
        "one shot": (carphone[:15], carphone[15:]),
        "black frames": ([*0 * one, *0 * one, *one], [*0 * one, *0 * one, *other]),
        "title card": ([*bikes[[100] * 20], *one], [*bikes[[100] * 20], *other]),
        "fixed camera": takes,
    }[case]
    (train_clip,), (test_clip,) = load_clips(
        save_video(tmp_path / "a.y4m", train), save_video(tmp_path / "b.y4m", test)
    )
    assert (train_clip.length, test_clip.length) == (len(train), len(test))


def test_large_vimeo_dataset_is_compared_by_bytes_without_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_DECODED_SEQUENCES", 2)
    names = [f"00001/{number:04d}" for number in range(8)]
    for seed, name in enumerate(names):
        (tmp_path / "sequences" / name).mkdir(parents=True)
        for number, frame in enumerate(create_noise(seed, 7), 1):
            Image.fromarray(frame).save(tmp_path / "sequences" / name / f"im{number}.png")
    (tmp_path / "sep_trainlist.txt").write_text("\n".join(names[:5]))
    (tmp_path / "sep_testlist.txt").write_text("\n".join(names[5:]))
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("a frame was decoded"))
        train, test = load_clips(tmp_path, tmp_path)
        assert len({clip.fingerprint for clip in train + test}) == 8
    assert ([clip.name for clip in train], [clip.name for clip in test]) == (names[:5], names[5:])
    assert np.array_equal(list(test[1].frames()), create_noise(6, 7))

    shutil.copytree(tmp_path / "sequences" / names[2], tmp_path / "sequences" / names[7], dirs_exist_ok=True)
    with pytest.raises(UsageError, match=f"{OVERLAP_MESSAGE}: {names[2]} and {names[7]}"):
        load_clips(tmp_path, tmp_path)

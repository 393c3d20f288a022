from dataclasses import replace
from fractions import Fraction

import pytest
import torch

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.clips import Clip, convert_clip


def create_counting_clip(read_indices, start=0):
    def frames():
        for index in range(start, start + 6):
            read_indices.append(index)
            yield torch.full((2, 3, 3), index, dtype=torch.uint8)

    return Clip("count", 6, 2, 3, frames)


def test_read_frames_stops_after_last_index():
    read_indices = []
    clip = create_counting_clip(read_indices)
    assert [int(frame.max()) for frame in clip.read_frames(torch.tensor([1, 3]))] == [1, 3]
    assert list(clip.read_frames([])) == []
    assert read_indices == [0, 1, 2, 3]


@pytest.mark.parametrize("indices", [[2, 1], [1, 1], [-1], [6]])
def test_read_frames_rejects_invalid_indices(indices):
    with pytest.raises(UsageError, match="must be ascending, from 0 to 5"):
        create_counting_clip([]).read_frames(indices)


def test_convert_clip_maps_gray_to_limited_range():
    clip = create_counting_clip([], start=250)
    converted = convert_clip(clip, "yuv420")
    assert convert_clip(clip, "rgb") is clip and converted.color == "yuv420"
    assert [frame[1, 2].tolist() for frame in converted.read_frames([0, 5])] == [[231, 128, 128], [235, 128, 128]]
    with pytest.raises(UsageError, match="color='rgb'"):
        convert_clip(converted, "rgb")


def test_fingerprint_depends_on_frames_and_rate_but_not_name():
    clip = create_counting_clip([])
    assert clip.fingerprint == replace(clip, name="other").fingerprint
    assert clip.fingerprint != create_counting_clip([], start=1).fingerprint
    assert clip.fingerprint != replace(clip, frame_rate=Fraction(30)).fingerprint

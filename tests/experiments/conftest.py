from fractions import Fraction

import av
import numpy as np
import pytest


@pytest.fixture
def write_video():
    """Writes uint8 RGB frames (T, H, W, 3) without loss, or random ones if given a seed."""

    def write_frames(path, frames=0, length=4, size=(36, 40), rate=Fraction(25)):
        if isinstance(frames, int):
            frames = np.random.default_rng(frames).integers(100, 156, (length, *size, 3), dtype=np.uint8)
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(str(path), "w", format="matroska") as container:
            stream = container.add_stream("ffv1", rate=rate)
            stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
            stream.codec_context.pix_fmt = "bgr0"
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())
        return frames

    return write_frames

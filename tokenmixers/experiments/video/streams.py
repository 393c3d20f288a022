"""Opens a file's video stream with FFmpeg, with errors that quote FFmpeg's reason."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from io import BytesIO
from pathlib import Path

import av
from av.container import InputContainer
from av.rational import AVRational
from av.stream import Disposition

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.source import DAMAGED_REASON, create_read_error, translate_read_errors
from tokenmixers.utils.video import MAX_FRAME_SIZE, validate_frame_size

# Opening a file may decode a frame, so FFmpeg gets the limit too. Decoders pad their rows.
PIXEL_LIMIT_OPTIONS = {"max_pixels": str((MAX_FRAME_SIZE + 64) ** 2)}
_MAX_LOG_MESSAGES = 3


@contextmanager
def open_stream(
    path: Path, demuxer: str | None = None, content: range | bytes | None = None, **options: str
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The container and its main video stream. `content` is a byte range of the file, or bytes to open instead."""

    def open_container() -> InputContainer:
        # FFmpeg would parse the start of a relative name such as "take:1.mp4" as a protocol.
        url = str(path.absolute())
        if isinstance(content, range):
            url = f"subfile,,start,{content.start},end,{content.stop},,:{url}"
        file = BytesIO(content) if isinstance(content, bytes) else url
        return av.open(file, "r", demuxer, PIXEL_LIMIT_OPTIONS | options)

    def create_error(reason: object) -> UsageError:
        return create_read_error(path, explain_failure(reason, lambda: open_container().close()))

    try:
        container = open_container()
    except av.FFmpegError as error:
        raise create_error(error.strerror) from error
    with translate_read_errors(path), container:
        still_dispositions = Disposition.attached_pic | Disposition.timed_thumbnails
        streams = [stream for stream in container.streams.video if not stream.disposition & still_dispositions]
        # The tty demuxer renders any text file as a video.
        if not streams or container.format.name == "tty":
            raise UsageError(f"{path} has no video stream.")
        streams = [stream for stream in streams if stream.codec_context is not None]
        if not streams:
            raise create_error("FFmpeg has no decoder for its codec")
        # An animated AVIF or HEIF also has a stream with one still image.
        stream = max(streams, key=lambda stream: (stream.frames != 1, _count_pixels(stream)))
        if not _count_pixels(stream):
            raise create_error(f"{DAMAGED_REASON}, or its frames have a width or height over {MAX_FRAME_SIZE}")
        decoder = stream.codec_context
        validate_frame_size(path, decoder.height, decoder.width)
        decoder.options = dict(PIXEL_LIMIT_OPTIONS)
        # With several threads, the H.264 decoder does not flag a damaged frame.
        decoder.thread_count = 1
        yield container, stream


def explain_failure(reason: object, repeat_call: Callable[[], object]) -> str:
    """`reason`, and what FFmpeg logs when the failed call is repeated. Its error codes alone name no cause."""
    previous_level = av.logging.get_level()
    av.logging.set_level(av.logging.WARNING)
    try:
        with av.logging.Capture() as records, suppress(av.FFmpegError):
            # FFmpeg's log omits a message that equals the previous one, even from another file.
            av.logging.log(av.logging.WARNING, "", "")
            repeat_call()
    finally:
        av.logging.set_level(previous_level)
    lines = (re.split(r"\n| \(repeated ", message)[0].strip(" .") for _, _, message in records)
    messages = list(dict.fromkeys(filter(None, lines)))[:_MAX_LOG_MESSAGES]
    return f"{reason} (FFmpeg: {'; '.join(messages)})" if messages else str(reason)


def to_fraction(ratio: AVRational) -> Fraction | None:
    """None if `ratio` is unset."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def _count_pixels(stream: av.VideoStream) -> int:
    return stream.codec_context.width * stream.codec_context.height

"""The frame size, frame rate and pixel format that the name of a raw YUV file specifies."""

import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av

from tokenmixers.errors import UsageError
from tokenmixers.utils.video import DEFAULT_FRAME_RATE

NAMING_HINT = "Name the file like clip_1920x1080_50fps_420_10bit.yuv, with its size, rate, chroma format and depth."

_NAMED_SIZES = {
    "sqcif": (128, 96),
    "qcif": (176, 144),
    "cif": (352, 288),
    "4cif": (704, 576),
    "16cif": (1408, 1152),
    "sif": (352, 240),
    "qvga": (320, 240),
    "vga": (640, 480),
    "720p": (1280, 720),
    "1080p": (1920, 1080),
    "1080i": (1920, 1080),
    "1440p": (2560, 1440),
    "2160p": (3840, 2160),
    "uhd": (3840, 2160),
    "4k": (3840, 2160),
}
_INTERLEAVED = {"nv12": "nv12", "nv21": "nv21", "uyvy": "uyvy422", "yuyv": "yuyv422", "yuy2": "yuyv422"}
_MATRICES = {"601": "ITU601", "709": "ITU709", "2020": "BT2020"}
_START, _END = r"(?<![a-z0-9])", r"(?![a-z0-9])"
_NUMBER = r"\d+(?:\.\d+)?"
_DEPTH = "8|9|10|12|14|16"
_CHROMA = "400|410|411|420|422|440|444"


@dataclass(frozen=True)
class YuvFormat:
    """`size` is (width, height). It, `chroma`, `depth` and `matrix` are None if the name omits them."""

    size: tuple[int, int] | None
    frame_rate: Fraction
    pixel_format: str
    chroma: str | None
    depth: int | None
    matrix: str | None
    full_range: bool


def parse_yuv_name(path: Path) -> YuvFormat:
    """The defaults are 8-bit 4:2:0 in limited range, at 25 frames per second."""
    name = path.stem.lower()

    def find_field(field_name: str, *patterns: str) -> str | None:
        values = {value for pattern in patterns for value in re.findall(pattern, name)}
        if len(values) > 1:
            raise UsageError(
                f"The name of {path} specifies two {field_name}: {' and '.join(sorted(values))}. {NAMING_HINT}"
            )
        return values.pop() if values else None

    size, after_size = None, ""
    if size_text := find_field("sizes", r"(?<!\d)\d+[x\u00d7]\d+"):
        width, height = map(int, re.findall(r"\d+", size_text))
        size = width, height
    elif size_text := find_field("sizes", rf"{_START}({'|'.join(_NAMED_SIZES)})(?![a-z])"):
        size = _NAMED_SIZES[size_text]
    if size_text:
        before_size, _, after_size = name.rpartition(size_text)
        name = f"{before_size}_{after_size}"

    if order := find_field(
        "sample orders", rf"{_START}(yv12|yv16|yv24|p010|v210|rgb|gbr|bgr)(?:p?\d*(?:le|be)?){_END}"
    ):
        raise UsageError(f"{path} is named as {order}, which is not supported. Convert it to planar YUV or Y4M.")
    chroma = find_field(
        "chroma formats",
        rf"(?:yuvj?|bit|{_START}(?:p|i|cf)?)(?!400)({_CHROMA})(?:p?(?:{_DEPTH})(?:le|be|bits?|b)?|p|yuv)?{_END}",
        rf"(?:yuv|{_START}p)(400)(?!\d)",
    )
    depth = find_field(
        "depths",
        rf"(?:(?<!\d)|(?<=4[0-4][0-4]))({_DEPTH})(?:[_-]?(?:bits?|b)|le|be)(?![a-z])",
        rf"(?:(?:{_CHROMA})p|gr[ae]y)({_DEPTH}){_END}",
    )
    # Before the size, these are more likely part of a title.
    is_gray = chroma == "400" or (not chroma and re.search(rf"{_START}(400|gr[ae]y\d*(le|be)?){_END}", after_size))
    pixel_format = "gray" if is_gray else f"yuv{chroma or 420}p"
    if interleaved := find_field("sample orders", rf"{_START}({'|'.join(_INTERLEAVED)})(?:422)?{_END}"):
        pixel_format = _INTERLEAVED[interleaved]
    if depth not in (None, "8"):
        pixel_format += f"{depth}be" if re.search(rf"{depth}be{_END}", name) else f"{depth}le"
    if pixel_format not in av.video.format.names:
        raise UsageError(f"{path} is named as {pixel_format}, which is no FFmpeg pixel format. {NAMING_HINT}")

    rate = find_field(
        "rates", rf"(\d+000[_-]1001|{_NUMBER})[_ -]?(?:fps|hz)(?![a-z0-9])", rf"{_START}fps({_NUMBER}){_END}"
    )
    if rate is None and (
        unlabeled_rate := re.match(rf"[_@ pi-]?(?!0|{_CHROMA})({_NUMBER}){_END}(?![_-]bit)", after_size)
    ):
        rate = unlabeled_rate[1]
    matrix = find_field("matrices", rf"{_START}(?:bt|rec)\.?(601|709|2020){_END}", rf"(?:bit|420|422|444)_(709){_END}")
    full_range = bool(re.search(rf"{_START}(yuvj|full[_-]?range)", name))
    bits = int(depth) if depth else None
    return YuvFormat(size, _parse_frame_rate(rate), pixel_format, chroma, bits, _MATRICES.get(matrix or ""), full_range)


def _parse_frame_rate(text: str | None) -> Fraction:
    rate = Fraction(re.sub("[_-]", "/", text or "0"))
    if text in ("2398", "2997", "5994"):
        rate /= 100
    ntsc_rate = Fraction(round(rate) * 1000, 1001)  # 29.97 stands for 30000/1001.
    return ntsc_rate if rate.denominator > 1 and abs(rate - ntsc_rate) < 0.005 else rate or DEFAULT_FRAME_RATE

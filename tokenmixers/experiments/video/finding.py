"""Opens the video at a path, or finds all videos below it."""

import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from natsort import natsorted, ns
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.containers import ContainerSource
from tokenmixers.experiments.video.frame_names import get_name_template
from tokenmixers.experiments.video.image_sequence import ImageSequence, list_images, select_frames, warn_skipped_images
from tokenmixers.experiments.video.images import IMAGE_SUFFIXES, MultiFrameImage, list_pages, open_image
from tokenmixers.experiments.video.source import VideoSource, translate_read_errors
from tokenmixers.experiments.video.uncompressed import RawYuvSource, Y4MSource
from tokenmixers.experiments.video.vimeo import Split, find_vimeo_list, read_vimeo_list
from tokenmixers.utils.lists import format_truncated_list, group_by
from tokenmixers.utils.video import Color

VIDEO_SUFFIXES = (
    ".264 .265 .266 .3gp .apng .asf .avi .avifs .dv .flv .gif .h264 .h265 .h266 .heics .hevc .ivf .m2ts .m2v .m4v "
    ".mjpeg .mjpg .mkv .mov .mp4 .mpeg .mpg .mts .mxf .nut .obu .ogv .ts .vob .vvc .webm .wmv .y4m .yuv"
)
_ANIMATION_SUFFIXES = (".avif", ".heic", ".heif", ".png", ".tif", ".tiff", ".webp")
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")

Opener = Callable[[], VideoSource]


def open_video(path: Path) -> VideoSource:
    """Open a video file, a directory of frames, or a still or animated image.

    Raises:
        UsageError: If `path` is missing, unsupported or truncated. Damaged frames raise it when they are read.
    """
    path = Path(path)
    if path.is_dir():
        with translate_read_errors(path):
            file_names = os.listdir(path)
        images = list_images(file_names)
        frames = select_frames(path, images - _find_previews(images, file_names))
        if not frames:
            details = f" These images form no sequence: {format_truncated_list(sorted(images))}." if images else ""
            raise UsageError(f"{path} contains no numbered frames ({' '.join(IMAGE_SUFFIXES)}).{details}")
        warn_skipped_images(path / name for name in images.difference(frames))
        return ImageSequence(path, frames)
    if not path.is_file():
        raise UsageError(f"There is no video or directory at {path}.")
    suffix = path.suffix.lower()
    if suffix in (".yuv", ".y4m"):
        return RawYuvSource(path) if suffix == ".yuv" else Y4MSource(path)
    if animation_cls := _get_animation_class(path):
        return animation_cls(path)
    return ImageSequence(path.parent, (path.name,)) if suffix in IMAGE_SUFFIXES else ContainerSource(path)


def read_frames(path: Path, color: Color = "rgb") -> Iterator[Tensor]:
    """Iterate over the frames (H, W, 3) of the video at `path`. Short for `open_video(path).frames(color=color)`."""
    return open_video(path).frames(color=color)


def find_videos(path: Path, split: Split) -> dict[str, Opener]:
    """A function that opens each video, by its name within `path`: a video, a Vimeo-90k list or a directory tree."""
    if path.is_dir():
        skipped_images: list[Path] = []
        openers = dict(_search_directory(path, "", split, frozenset(), skipped_images))
        warn_skipped_images(skipped_images)
        if not openers:
            raise UsageError(f"{path} contains no videos ({VIDEO_SUFFIXES}) and no numbered frames.")
        return openers
    if path.suffix.lower() == ".txt" and path.is_file():
        return dict(read_vimeo_list(path))
    return {path.name: partial(open_video, path)}


def _search_directory(
    directory: Path, prefix: str, split: Split, ancestors: frozenset[Path], skipped_images: list[Path]
) -> Iterator[tuple[str, Opener]]:
    """Appends the images that it does not use to `skipped_images`."""
    resolved = directory.resolve()
    if resolved in ancestors:  # a symbolic link to an ancestor
        return
    with translate_read_errors(directory), os.scandir(directory) as entries:
        is_directory = {entry.name: entry.is_dir() for entry in entries if entry.name[0] != "."}
    if vimeo_list := find_vimeo_list(directory, is_directory, split):
        yield from read_vimeo_list(vimeo_list, prefix).items()
        return
    file_names = [name for name in is_directory if not is_directory[name]]
    images = list_images(name for name in file_names if not _is_video(name))
    previews = _find_previews(images, file_names)
    animations = _find_animations(directory, images - previews)
    children = [
        name
        for name in is_directory
        if name not in _SYSTEM_DIRECTORIES and (is_directory[name] or _is_video(name) or name in animations)
    ]
    frames = select_frames(directory, images - previews - animations)
    # A single image is a video only if the user gave its directory and there is nothing else.
    if len(frames) == 1 and (prefix or children):
        frames = ()
    skipped_images += [directory / name for name in images.difference(frames, animations)]
    if frames:
        yield prefix.rstrip("/") or resolved.name, partial(ImageSequence, directory, frames)
    ancestors |= {resolved}
    for name in natsorted(sorted(children), alg=ns.IGNORECASE):
        if is_directory[name]:
            yield from _search_directory(directory / name, f"{prefix}{name}/", split, ancestors, skipped_images)
        else:
            yield prefix + name, partial(open_video, directory / name)


def _is_video(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES.split()


def _find_previews(images: frozenset[str], file_names: Collection[str]) -> set[str]:
    """Images named after a video, such as clip1.jpg beside clip1.mp4, unless they are part of a longer sequence."""
    video_names = {form for name in file_names if _is_video(name) for form in (name, os.path.splitext(name)[0])}
    previews: set[str] = set()
    for group in group_by(images, get_name_template).values() if video_names else ():
        matches = [name for name in group if os.path.splitext(name)[0] in video_names]
        previews.update(matches if 2 * len(matches) > len(group) else ())
    return previews


def _find_animations(directory: Path, images: frozenset[str]) -> set[str]:
    """A long group of similar names is sampled at both ends, so that a frame sequence costs two header reads."""
    candidates = sorted(name for name in images if name.lower().endswith(_ANIMATION_SUFFIXES))
    return {
        name
        for group in group_by(candidates, lambda name: (get_name_template(name), name[-4:].lower())).values()
        if any(_get_animation_class(directory / name) for name in {group[0], group[-1]})
        for name in group
        if _get_animation_class(directory / name)
    }


def _get_animation_class(path: Path) -> Callable[[Path], VideoSource] | None:
    """The reader for an animated image. The content decides, since downloads often have another format's extension."""
    with translate_read_errors(path), path.open("rb") as file:
        header = file.read(64)
    is_image_track = header[4:8] == b"ftyp" and (b"avis" in header or b"msf1" in header)  # AVIF and HEIF sequences
    if is_image_track or header.startswith(b"GIF8"):
        return ContainerSource
    if not header.startswith((b"\x89PNG", b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")) and header[8:12] != b"WEBP":
        return None
    try:
        with open_image(path) as image:
            if len(list_pages(image)) == 1:
                return None
    except UsageError:
        return None  # The reader for stills reports the error, if the image is used.
    return ContainerSource if image.format == "PNG" else MultiFrameImage

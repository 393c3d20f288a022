"""Assigns test clips to classes, such as UVG or HEVC B, over which the field averages its results."""

import re
from pathlib import PurePosixPath

from tokenmixers.experiments.results import JsonObject

UNCLASSIFIED = "other"
_SEQUENCES = {
    "UVG": "beauty bosphorus honeybee jockey readysetgo shakendry yachtride",
    "MCL-JCV": " ".join(f"videosrc{number:02}" for number in range(1, 31)),
    "HEVC A": "traffic peopleonstreet nebutafestival steamlocomotivetrain",
    "HEVC B": "basketballdrive bqterrace cactus kimono parkscene",
    "HEVC C": "basketballdrill bqmall partyscene racehorses",
    "HEVC D": "basketballpass blowingbubbles bqsquare",
    "HEVC E": "fourpeople johnny kristenandsara",
    "HEVC F": "basketballdrilltext chinaspeed slideediting slideshow",
}
_CLASSES = {sequence: name for name, sequences in _SEQUENCES.items() for sequence in sequences.split()}
_ALIASES = {"readysteadygo": "readysetgo", "kimono1": "kimono", "racehorsesc": "racehorses"}
# A name, and optionally a format that starts with a frame size. traffic_cam.mp4 is therefore not HEVC's Traffic.
_NAME_AND_FORMAT = re.compile(r"([a-z0-9]+)(?:[_ -]\d{3,4}[xp].*)?")
_CLASS_D_WIDTH = 416  # RaceHorses is in both class C and class D.


def parse_sequence_name(clip_name: str) -> str:
    """Return a well-known sequence's name without its format, such as "beauty", or else the file's lowercase stem."""
    stem = PurePosixPath(clip_name).stem.casefold()
    name = match[1] if (match := _NAME_AND_FORMAT.fullmatch(stem)) else stem
    return _ALIASES.get(name, name if name in _CLASSES else stem)


def classify_clip(clip: JsonObject) -> str:
    """Return the class of a record in `results["test"]`: its subdirectory, or else that of its well-known name."""
    path = PurePosixPath(clip["name"])
    # Numbered directories, such as Vimeo-90k's 00001/0001, are no classes.
    if directories := [part for part in path.parent.parts if not part.isdigit()]:
        return "/".join(directories)
    sequence = parse_sequence_name(clip["name"])
    if sequence == "racehorses" and clip["width"] <= _CLASS_D_WIDTH:
        return "HEVC D"
    return _CLASSES.get(sequence, UNCLASSIFIED)

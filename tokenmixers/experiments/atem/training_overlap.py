"""The record of a study's training clips, by which `atem evaluate` recognizes them in a test set."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from tokenmixers.experiments.atem.clips import Clip, SourceFrames
from tokenmixers.experiments.results import JsonObject, Results
from tokenmixers.utils.lists import group_by

MAX_LISTED_CLIPS = 200  # of each set; results.json has only the digests of the others


class TrainingOverlap(NamedTuple):
    identical: list[str]  # the names of the test clips that are training clips
    warnings: list[str]


def describe_training_clips(**sets: Sequence[Clip]) -> JsonObject:
    """Return the entries of results.json: the records of each set's first clips, and `unlisted_digests`."""
    records = {
        name: [{**clip.to_record(), "digest": _get_digest(clip)} for clip in clips[:MAX_LISTED_CLIPS]]
        for name, clips in sets.items()
    }
    unlisted_digests = [_get_digest(clip) for clips in sets.values() for clip in clips[MAX_LISTED_CLIPS:]]
    return {**records, "unlisted_digests": unlisted_digests}


def find_training_overlap(results: Results, clips: Sequence[Clip]) -> TrainingOverlap:
    """Compare `clips` with the training and validation clips that the study `results` records."""
    train, validation = results.get("train"), results.get("validation")
    records = [record for part in (train, validation) if isinstance(part, list) for record in part]
    digests = {record.get("digest") for record in records}.union(results.get("unlisted_digests", []))
    records_by_stem = group_by(records, lambda record: _get_stem(record["name"]))
    identical, warnings = [], []
    for clip in clips if records else ():
        similar = records_by_stem.get(_get_stem(clip.name), [])
        # Earlier releases recorded no digest, so there the name and the frame size identify a clip.
        sizes = [(record["height"], record["width"]) for record in similar if "digest" not in record]
        if _get_digest(clip) in digests or clip.source_size in sizes:
            identical.append(clip.name)
        elif similar:
            warnings.append(f"{clip.name} is named like the training clip {similar[0]['name']}, and may be a copy.")
    if isinstance(train, list) and len(train) >= MAX_LISTED_CLIPS and "unlisted_digests" not in results:
        warnings.append(f"The test clips were compared with only the first {len(train)} training clips.")
    return TrainingOverlap(identical, warnings)


def _get_digest(clip: Clip) -> str:
    return clip.frames.source_digest.hex()[:16] if isinstance(clip.frames, SourceFrames) else clip.fingerprint


def _get_stem(name: str) -> str:
    """Numbered names, such as Vimeo-90k's 00001/0001, are distinct only with their directory."""
    stem = PurePosixPath(name).stem
    return (name if stem.isdigit() else stem).casefold()

"""Detection of duplicate clips: by their bytes, or by thumbnails, which survive re-encoding, resizing and trimming."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmixers.experiments.video.source import VideoSource
from tokenmixers.utils.lists import group_by


class _Thresholds(NamedTuple):
    """The first two are root-mean-square differences between thumbnails, in gray levels."""

    min_motion: float
    max_error: float
    min_shared_transitions: int


_FINE = _Thresholds(min_motion=2, max_error=6, min_shared_transitions=1)
# Heavy compression hides small motion, but larger motion remains.
_COARSE = _Thresholds(min_motion=6, max_error=10, min_shared_transitions=3)
_MIN_CONTRAST = 1.5  # A thumbnail with a lower standard deviation is flat, and would match any other flat one.
_MIN_SHARED_FRACTION = 0.5  # Unrelated videos may share a few frames, such as a title card.
_MIN_CORRELATION = 0.9
_MIN_MOTION_CORRELATION = 0.7
_MAX_INDEXED_FRAMES = 1 << 14
_QUERY_BATCH_SIZE = 256


def find_identical_files(
    sources: dict[str, VideoSource], candidates: dict[str, VideoSource]
) -> Iterator[tuple[str, str]]:
    """The names of each source and candidate with the same bytes. Only files of equal size are read."""
    names_by_size = group_by(candidates, lambda name: _get_first_file_size(candidates[name]))
    names_by_digest = defaultdict(list)
    for name, source in sources.items():
        if (unhashed_names := names_by_size.get(_get_first_file_size(source))) is None:
            continue
        while unhashed_names:
            candidate = unhashed_names.pop()
            names_by_digest[candidates[candidate].compute_digest()].append(candidate)
        for candidate in names_by_digest.get(source.compute_digest(), ()):
            pairs = zip(source.list_files(), candidates[candidate].list_files(), strict=True)
            if all(first.samefile(second) or filecmp.cmp(first, second, shallow=False) for first, second in pairs):
                yield name, candidate


def _get_first_file_size(source: VideoSource) -> int:
    return next(source.list_files()).stat().st_size


@dataclass(frozen=True)
class PerceptualFingerprint:
    """uint8 `thumbnails` (N, 256) of every `stride`th frame, without flat ones. `key_rows` are those after motion."""

    thumbnails: np.ndarray
    key_rows: list[int]
    stride: int

    @classmethod
    def from_thumbnails(cls, thumbnails: Sequence[np.ndarray], stride: int = 1) -> "PerceptualFingerprint":
        rows = np.array([thumbnail.ravel() for thumbnail in thumbnails if thumbnail.std() > _MIN_CONTRAST])
        return cls(rows, _select_key_rows(rows, _FINE.min_motion), stride)


class DuplicateFinder:
    """An index of clips by name. The cost of a search is bounded for each frame of the query."""

    def __init__(self, clips: dict[str, PerceptualFingerprint]) -> None:
        self._clips = clips
        step = sum(len(clip.key_rows) for clip in clips.values()) // _MAX_INDEXED_FRAMES + 1
        rows = [(name, row) for name, clip in clips.items() for row in clip.key_rows[::step]]
        self._row_names = [name for name, _ in rows]
        self._index = _normalize_rows(np.array([clips[name].thumbnails[row] for name, row in rows])) if rows else None

    def find_duplicate(self, query: PerceptualFingerprint) -> str | None:
        """The name of an indexed clip that contains over half of `query`, or of which `query` contains over half."""
        if self._index is None or not query.key_rows:
            return None
        rows, correlations = _find_nearest(_normalize_rows(query.thumbnails[query.key_rows]), self._index)
        for name in dict.fromkeys(self._row_names[row] for row in rows[correlations > _MIN_CORRELATION]):
            if _is_excerpt(query, self._clips[name]) or _is_excerpt(self._clips[name], query):
                return name
        return None


def _is_excerpt(excerpt: PerceptualFingerprint, clip: PerceptualFingerprint) -> bool:
    keys = _normalize_rows(clip.thumbnails)
    if len(excerpt.key_rows) == 1:
        return bool(_match_thumbnails(excerpt.thumbnails[:1], keys, _FINE.min_motion)[1][0])
    for thresholds in (_FINE, _COARSE):
        queries = excerpt.thumbnails[_select_key_rows(excerpt.thumbnails, thresholds.min_motion)]
        rows, is_match = _match_thumbnails(queries, keys, thresholds.max_error)
        # Frames alone would match any two takes of a fixed camera, so the transitions between them must match too.
        transitions = _normalize_rows(np.diff(_normalize_rows(queries), axis=0))
        correlations = (transitions * _normalize_rows(np.diff(keys[rows], axis=0))).sum(axis=1)
        shared_count = (is_match[:-1] & is_match[1:] & (correlations > _MIN_MOTION_CORRELATION)).sum()
        max_count = min(len(transitions), len(keys) * clip.stride / excerpt.stride)
        if shared_count >= thresholds.min_shared_transitions and shared_count > _MIN_SHARED_FRACTION * max_count:
            return True
    return False


def _select_key_rows(thumbnails: np.ndarray, distance: float) -> list[int]:
    """The first row, and each that is more than `distance` from the last selected row."""
    rows, last = [], None
    for row, thumbnail in enumerate(thumbnails):
        if last is None or (thumbnail - last).std() > distance:
            rows.append(row)
            last = thumbnail.astype(np.float32)
    return rows


def _match_thumbnails(thumbnails: np.ndarray, keys: np.ndarray, max_error: float) -> tuple[np.ndarray, np.ndarray]:
    """For each thumbnail, its nearest row of the normalized `keys`, and whether that is the same image."""
    rows, correlations = _find_nearest(_normalize_rows(thumbnails), keys)
    errors = thumbnails.std(axis=1) * np.sqrt(2 * (1 - correlations).clip(0))
    return rows, (correlations > _MIN_CORRELATION) & (errors < max_error)


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Zero mean and unit length, since a wrong color range changes the brightness and the contrast."""
    centered = rows.astype(np.float32) - rows.mean(axis=1, keepdims=True, dtype=np.float32)
    return centered / np.linalg.norm(centered, axis=1, keepdims=True).clip(1e-6)


def _find_nearest(queries: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts = range(0, len(queries), _QUERY_BATCH_SIZE)
    rows = np.concatenate([(queries[start : start + _QUERY_BATCH_SIZE] @ keys.T).argmax(axis=1) for start in starts])
    return rows, (queries * keys[rows]).sum(axis=1)

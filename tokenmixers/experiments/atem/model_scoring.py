"""Scores one model file on all test clips at several rates, as tasks of a `ScoreCache`."""

import hashlib
import io
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress

from tokenmixers.experiments.atem import evaluation
from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.metrics import Metrics, pool_metrics
from tokenmixers.experiments.atem.score_cache import ScoreCache, TaskResult
from tokenmixers.experiments.atem.scoring_settings import ScoringSettings
from tokenmixers.experiments.matching import count_parameters
from tokenmixers.experiments.progress import open_progress_bar
from tokenmixers.experiments.results import Run
from tokenmixers.integrations.vct import Codec, load_model
from tokenmixers.integrations.vct.bitstream import MODEL_HASH_BYTES
from tokenmixers.integrations.vct.cost import count_macs_per_block

BIT_MAP_FILE = "bit_map.npy"
_TIME_KEYS = ("encode_seconds", "decode_seconds")


def hash_model(data: bytes) -> str:
    """Return the hash of a model file that its bitstreams record, in hexadecimal."""
    return hashlib.sha256(data).digest()[:MODEL_HASH_BYTES].hex()


class ModelScorer:
    """Every process creates one from its own copy of the model file, and makes the same calls.

    `mac_counts` caches the MACs per block by configuration, which the seeds of a mixer share.
    """

    def __init__(
        self,
        path: Path,
        clips: Sequence[Clip],
        settings: ScoringSettings,
        device: torch.device,
        mac_counts: dict[str, int],
    ) -> None:
        self._path, self._clips, self._settings, self._device = path, clips, settings, device
        self._intra_period, self._is_estimate = settings.test_conditions.intra_period, settings.rate == "estimate"
        self._hash, model = hash_model(path.read_bytes()), load_model(path)
        self.config = config = model.config
        if (config_key := config.to_json()) not in mac_counts:
            mac_counts[config_key] = count_macs_per_block(model.entropy)
        self._description = {
            "context_frames": config.context_frames,
            "model_hash": self._hash,
            "parameters": count_parameters(model.entropy),
            "macs_per_pixel": mac_counts[config_key] / config.block_pixels**2,
            "dim": config.dim,
            "mlp_width": round(config.mlp_ratio * config.dim),
            "token_side": config.patch,
            "is_estimate": self._is_estimate,
        }
        self._model = model.to(device)

    def score_steps(self, steps: Sequence[float], cache: ScoreCache, progress: Progress, label: str) -> list[Run]:
        """Return one run for each quantizer step."""
        clips = self._clips
        # The sample is coded first, so that a model that cannot decode fails before the long part.
        with open_progress_bar(progress, f"{label}: checking real files", None):
            sample_size = min(self._settings.check_clips, len(clips)) if self._is_estimate else 0
            end_steps = sorted({min(steps), max(steps)})
            checks = self._run_tasks(cache, "check", self._check_clip, range(sample_size), end_steps, lambda _: None)

        frame_count, action = len(steps) * sum(clip.length for clip in clips), self._settings.rate
        with open_progress_bar(progress, f"{label}: scoring", frame_count) as advance:

            def skip_clip(index: int) -> None:
                for _ in range(clips[index].length):
                    advance()

            indices = sorted(range(len(clips)), key=lambda index: -clips[index].pixels)
            score_clip = partial(self._estimate_clip if self._is_estimate else self._code_clip, on_frame=advance)
            scores = self._run_tasks(cache, action, score_clip, indices, steps, skip_clip)
        sample = [check for step_checks in checks.values() for check in step_checks]
        runs = [self._create_run(step, scores[step], sample or scores[step]) for step in steps]
        for run in runs:
            if step_checks := checks.get(run["quant_step"]):
                run["checks"] = step_checks
        return runs

    def store_bit_map(self, step: float, cache: ScoreCache) -> None:
        """Write `BIT_MAP_FILE` beside the cache, for the first test clip."""

        def serialize_bit_map() -> TaskResult:
            file = io.BytesIO()
            np.save(file, evaluation.compute_bit_map(self._model, self._clips[0], step, self._intra_period))
            return TaskResult({}, {BIT_MAP_FILE: file.getvalue()})

        cache.run_tasks({f"bit-map {self._hash}": serialize_bit_map})

    def _run_tasks(
        self,
        cache: ScoreCache,
        action: str,
        measure: Callable[[int, float], TaskResult],
        indices: Sequence[int],
        steps: Sequence[float],
        on_skip: Callable[[int], None],
    ) -> dict[float, list[Metrics]]:
        """Return `measure(index, step)` by step, in the order of the clips."""
        # The study's fixed settings determine the clip of each index and the test conditions.
        arguments = {
            f"{action} {self._hash} clip{index} step{step}": (index, step) for index in indices for step in steps
        }
        tasks = {key: partial(measure, *values) for key, values in arguments.items()}
        scores = cache.run_tasks(tasks, lambda key: on_skip(arguments[key][0]))
        by_step: dict[float, list[Metrics]] = {step: [] for step in steps}
        for key, (index, step) in sorted(arguments.items(), key=lambda item: item[1]):
            by_step[step].append({"name": self._clips[index].name, **scores[key]})
        return by_step

    def _estimate_clip(self, index: int, step: float, on_frame: Callable[[], None]) -> TaskResult:
        return TaskResult(evaluation.estimate_clip(self._model, self._clips[index], step, self._intra_period, on_frame))

    def _code_clip(self, index: int, step: float, on_frame: Callable[[], None]) -> TaskResult:
        metrics, bitstream = evaluation.code_clip(*self._codecs, self._clips[index], step, self._intra_period, on_frame)
        return TaskResult(metrics, {self._format_file_name("clip", index, step): bitstream})

    def _check_clip(self, index: int, step: float) -> TaskResult:
        sample = evaluation.truncate_clip(self._clips[index], self._settings.check_frames)
        metrics, bitstream = evaluation.check_estimate(self._model, *self._codecs, sample, step, self._intra_period)
        return TaskResult(metrics, {self._format_file_name("sample", index, step): bitstream})

    @cached_property
    def _codecs(self) -> tuple[Codec, Codec]:
        """An encoder and a decoder that share no state. A warm-up keeps kernel compilation out of their times."""
        encoder = Codec(self._path, self._device)
        decoder = deepcopy(encoder)
        frames = torch.zeros(3, self.config.block_pixels, self.config.block_pixels, 3, dtype=torch.uint8)
        list(decoder.decode(encoder.encode(frames).data))
        return encoder, decoder

    def _format_file_name(self, prefix: str, index: int, step: float) -> str:
        return f"{prefix}{index}{f'-step{step:g}' if len(self.config.quant_steps) > 1 else ''}.atem"

    def _create_run(self, step: float, records: list[Metrics], timed: list[Metrics]) -> Run:
        """The coding times are those of `timed`, scaled to the pixel count of `records`."""
        run = {"quant_step": step, **self._description, **pool_metrics(records)}
        run["estimated_bpp"] = sum(record["estimated_bpp"] * record["pixels"] for record in records) / run["pixels"]
        scale = run["pixels"] / sum(record["pixels"] for record in timed)
        run |= {key: scale * sum(record[key] for record in timed) for key in _TIME_KEYS}
        return run | {"clips": records}

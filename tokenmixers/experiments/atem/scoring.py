"""The part of an experiment that `atem compare` and `atem evaluate` share: scoring, anchors and the report."""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, TypeVar

from rich.progress import Progress

from tokenmixers.errors import translate_import_error
from tokenmixers.experiments.atem.scoring_settings import ScoringSettings
from tokenmixers.experiments.progress import open_progress_bar
from tokenmixers.experiments.results import Run
from tokenmixers.experiments.runner import Experiment, RunContext
from tokenmixers.experiments.study import RUNS, Study
from tokenmixers.experiments.training import run_on_main_process
from tokenmixers.files import write_atomically

with translate_import_error(__name__, "experiments"):
    from PIL import Image

    from tokenmixers.experiments.atem.anchor_curves import measure_anchor_curves
    from tokenmixers.experiments.atem.anchors import ANCHOR_VERSION, list_anchor_names
    from tokenmixers.experiments.atem.clips import Clip
    from tokenmixers.experiments.atem.evaluation import BIT_MAP_FRAME_INDEX, MODEL_FILE, translate_coding_errors
    from tokenmixers.experiments.atem.model_scoring import BIT_MAP_FILE, ModelScorer
    from tokenmixers.experiments.atem.overlays import match_overlays, read_overlay
    from tokenmixers.experiments.atem.score_cache import ScoreCache
    from tokenmixers.experiments.atem.summary import list_report_files, report_study
    from tokenmixers.experiments.video.conversion import render_rgb

BIT_MAP_FRAME = f"{RUNS}/bit_map_frame.png"
MODEL_CACHE, ANCHOR_CACHE = "scores.jsonl", "anchors.jsonl"

ScoringSettingsT = TypeVar("ScoringSettingsT", bound=ScoringSettings)


class ScoringExperiment(Experiment[ScoringSettingsT]):
    """A subclass calls `set_test_clips` in its constructor, and `score_model` in `run_arm`."""

    name = "atem"
    free_options: ClassVar[Sequence[str]] = ("anchors",)
    requires_float64 = True  # for the DCT and the entropy coder's probabilities

    def __init__(self, settings: ScoringSettingsT, progress: Progress) -> None:
        super().__init__(settings, progress)
        self._overlay_files = [read_overlay(Path(path)) for path in settings.overlay]
        self._mac_counts: dict[str, int] = {}

    def set_test_clips(self, clips: Sequence[Clip]) -> None:
        """Raises UsageError if an overlay does not apply to `clips`."""
        self.test_clips, self.color = clips, clips[0].color
        codecs = self.settings.anchor_codecs
        self._anchor_names = [name for name in list_anchor_names(self.color) if name.split()[0] in codecs]
        self._overlays = match_overlays(self._overlay_files, clips, self.settings.test_conditions.intra_period)

    def score_model(self, path: Path, context: RunContext, steps: Sequence[float] = ()) -> list[Run]:
        """Return one run for each of `steps`, by default the model's own. Every process must call this.

        Only the main process reads `path`, since the others may be on other machines.
        """
        accelerator, label = context.accelerator, context.label
        cache = ScoreCache(context.directory / MODEL_CACHE, accelerator)
        with tempfile.TemporaryDirectory() as directory, translate_coding_errors(label):
            (local_path := Path(directory, MODEL_FILE)).write_bytes(run_on_main_process(accelerator, path.read_bytes))
            scorer = ModelScorer(local_path, self.test_clips, self.settings, accelerator.device, self._mac_counts)
            runs = scorer.score_steps(steps or scorer.config.quant_steps, cache, self.progress, label)
            if "context_frames" not in context.arm:
                median_run = runs[(len(runs) - 1) // 2]
                scorer.store_bit_map(median_run["quant_step"], cache)
                median_run["bit_map"] = (context.directory / BIT_MAP_FILE).relative_to(context.study.out).as_posix()
        return runs

    def list_report_files(self) -> list[str]:
        return list_report_files([*dict.fromkeys(arm["mixer"] for arm in self.list_arms()), *self._anchor_names])

    def get_options(self) -> dict[str, object]:
        conditions = self.settings.test_conditions
        return super().get_options() | {"test_frames": conditions.frame_count, "intra_period": conditions.intra_period}

    def get_fixed_settings(self) -> dict[str, object]:
        return super().get_fixed_settings() | {"test": fingerprint_clips(self.test_clips)}

    def prepare_study(self, study: Study) -> None:
        conditions = self.settings.test_conditions.describe()
        if any(clip.is_downscaled for clip in self.test_clips):
            conditions += f" Clips are downscaled to a height and width of at most {self.settings.test_side} pixels."
        study.results.update(
            color=self.color,
            conditions=conditions,
            test=[{**clip.to_record(), "frame_rate": float(clip.frame_rate)} for clip in self.test_clips],
            overlays=self._overlays,
            bit_map_frame=BIT_MAP_FRAME,
        )

    def format_runs(self, runs: Sequence[Run]) -> str:
        points = ", ".join(f"{run['bpp']:.4f} bpp at {run['psnr']:.2f} dB" for run in runs)
        return f"{points} (estimated)" if runs[0]["is_estimate"] else points

    def run_baselines(self, study: Study) -> None:
        runs, intra_period = study.results["runs"], self.settings.test_conditions.intra_period
        cache, names = ScoreCache(study.out / RUNS / ANCHOR_CACHE, study.accelerator), self._anchor_names
        with open_progress_bar(self.progress, "Coding with the anchors", None) as advance:
            anchors = measure_anchor_curves(names, self.test_clips, runs, intra_period, cache, advance) if runs else []
        study.results.update(anchors=anchors, anchor_version=ANCHOR_VERSION)

    def finalize_study(self, study: Study) -> None:
        clip = self.test_clips[0]
        frame = next(clip.read_frames([min(BIT_MAP_FRAME_INDEX, clip.length - 1)]))
        rgb = frame if clip.color == "rgb" else render_rgb(frame, clip.color_tags)
        with write_atomically(study.out / BIT_MAP_FRAME) as temporary_path:
            Image.fromarray(rgb.numpy()).save(temporary_path)

    def write_report(self, study: Study) -> None:
        study.results["summary"] = report_study(study.out, study.results, study.console)


def fingerprint_clips(clips: Sequence[Clip]) -> str:
    """Return the count of `clips` and a hash of their contents, for a study's fixed settings."""
    digest = hashlib.sha256("".join(clip.fingerprint for clip in clips).encode()).hexdigest()[:16]
    return f"{len(clips)} clip(s), {digest}"

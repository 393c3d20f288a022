"""Times the user-facing interfaces on a small input, a large one, and one about ten times as large."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from interface_jobs import data, mixers, models
from interface_jobs.commands import create_command_jobs
from script import ScriptSettings, run_script

from tokenmixers import list_mixers
from tokenmixers.bench.rows import TOKENMIXERS, ResultRow, create_row
from tokenmixers.bench.timing import Implementation, Timer
from tokenmixers.errors import create_unknown_name_error

MIXER_PARTS = {
    "one_pass": mixers.create_forward_jobs,
    "streaming": mixers.create_streaming_jobs,
    "traced": partial(mixers.create_compiled_jobs, backend="aot_eager"),
    "inductor": partial(mixers.create_compiled_jobs, backend="inductor"),
}
"""Each takes a mixer's name."""
OTHER_PARTS = {
    "timm_models": models.create_timm_jobs,
    "language_models": models.create_language_model_jobs,
    "video_codec": models.create_video_codec_jobs,
    "image_codecs": models.create_image_codec_jobs,
    "videos": data.create_video_file_jobs,
    "data_sets": data.create_dataset_jobs,
    "commands": create_command_jobs,
}
"""Each takes a temporary directory."""
PARTS = (*MIXER_PARTS, *OTHER_PARTS)


@dataclass(frozen=True, kw_only=True)
class Settings(ScriptSettings):
    """Show how the time and the memory of each user-facing interface grow with its input."""

    parts: tuple[str, ...] = PARTS
    mixers: tuple[str, ...] = ()
    """For the first four parts. By default all, except that inductor compiles only attention and finch."""


@torch.no_grad()
def measure_cases(settings: Settings) -> Iterator[list[ResultRow]]:
    if unknown_parts := [part for part in settings.parts if part not in PARTS]:
        raise create_unknown_name_error("part", unknown_parts[0], PARTS)
    timer = Timer(min_rounds=3, clock=settings.clock)
    for part in settings.parts:
        with tempfile.TemporaryDirectory() as directory:
            if part in MIXER_PARTS:
                names = settings.mixers or (("attention", "finch") if part == "inductor" else list_mixers())
                jobs = (job for name in names for job in MIXER_PARTS[part](name))
            else:
                jobs = OTHER_PARTS[part](Path(directory))
            for job in jobs:
                case_row = create_row(job.subject, job.call, job.size, job.input_description)
                yield timer.measure_implementations(case_row, [Implementation(TOKENMIXERS, job.run)])


if __name__ == "__main__":
    run_script(Settings, measure_cases)

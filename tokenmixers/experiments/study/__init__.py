"""A resumable comparison of arms in one output directory."""

from tokenmixers.errors import translate_import_error

with translate_import_error(__name__, "experiments"):
    from tokenmixers.experiments.study.directory import RUNS, format_arm_name
    from tokenmixers.experiments.study.lifecycle import Study

__all__ = ["RUNS", "Study", "format_arm_name"]

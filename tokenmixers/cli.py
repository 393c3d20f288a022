"""The `tokenmixers` command. Each subcommand's options are the fields of a settings dataclass."""

import argparse
import operator
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import partial, reduce
from typing import Annotated, Any

import tyro
from rich.table import Table

from tokenmixers import __version__
from tokenmixers.bench.settings import BenchSettings
from tokenmixers.console import create_console
from tokenmixers.contract.check import run_checks
from tokenmixers.contract.mixer_under_test import DEFAULT_LENGTH
from tokenmixers.errors import UsageError, create_missing_extra_error
from tokenmixers.experiments import EXTRA_PACKAGES
from tokenmixers.experiments.atem.scoring_settings import EvaluateSettings
from tokenmixers.experiments.atem.settings import CompareSettings, DecodeSettings, EncodeSettings
from tokenmixers.experiments.tasks.coinflip.settings import CoinflipSettings
from tokenmixers.experiments.tasks.groups.settings import GroupsSettings
from tokenmixers.experiments.tasks.lm.settings import LMSettings
from tokenmixers.experiments.tasks.recall.settings import RecallSettings
from tokenmixers.experiments.tasks.settings import TaskSettings
from tokenmixers.experiments.vision.settings import VisionSettings
from tokenmixers.mixers import get_mixer_class, list_aliases, list_mixers
from tokenmixers.mixers.plugin_files import add_plugin_files
from tokenmixers.mixers.registry import load_plugin_files


@dataclass(frozen=True)
class ListSettings:
    """List the mixers, plugins included, with their capabilities."""

    pattern: tyro.conf.Positional[str] = "*"
    """A wildcard such as 'r*'."""


@dataclass(frozen=True)
class CheckSettings:
    """Test a mixer against the contract: causality, padding, streaming, dtypes and compilation."""

    name: tyro.conf.Positional[str]
    """A mixer, with any options, as in cnn:kernel_size=5. --plugin FILE imports a file that registers one."""
    device: str = "cpu"
    """The device to run on, such as cuda."""
    compile_backend: str = "aot_eager"
    """The back end for the torch.compile rule. inductor needs a C++ compiler."""
    length: int = DEFAULT_LENGTH
    """The token count of the long inputs. It should exceed the mixer's chunk and window sizes."""


@dataclass(frozen=True)
class AtemSettings:
    """Compare mixers in a video entropy model, and score, encode and decode videos with the trained models."""

    command: (
        Annotated[CompareSettings, tyro.conf.subcommand("compare")]
        | Annotated[EvaluateSettings, tyro.conf.subcommand("evaluate")]
        | Annotated[EncodeSettings, tyro.conf.subcommand("encode")]
        | Annotated[DecodeSettings, tyro.conf.subcommand("decode")]
    )


def run_list(settings: ListSettings) -> int:
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as plugin_warnings:
        names = list_mixers(settings.pattern)
    table = Table("mixer", "aliases", "causal", "bidirectional", "streams", "uses grid", "length", box=None)
    table.columns[0].overflow = "fold"
    for name in names:
        capabilities = get_mixer_class(name).capabilities
        flags = (capabilities.causal, capabilities.bidirectional, capabilities.streams, capabilities.uses_grid)
        length = "limited" if capabilities.has_max_len else "any"
        table.add_row(name, ", ".join(list_aliases(name)), *("yes" if flag else "no" for flag in flags), length)
    create_console().print(table if names else f"No mixer matches {settings.pattern!r}.")
    for warning in plugin_warnings:
        print(f"warning: {warning.message}", file=sys.stderr)
    return 0


def run_check(settings: CheckSettings) -> int:
    console, failure_count = create_console(), 0
    for result in run_checks(settings.name, settings.device, settings.compile_backend, settings.length):
        failure_count += result.failure is not None
        status, style = ("FAIL", "red") if result.failure else ("skip" if result.skip_reason else "ok  ", None)
        console.print(status, str(result), style=style, soft_wrap=True)
    console.print(settings.name, f"fails {failure_count} checks." if failure_count else "satisfies the contract.")
    return 1 if failure_count else 0


def run_bench(settings: BenchSettings) -> int:
    from tokenmixers.bench.run import run_benchmark

    return run_benchmark(settings)


def run_experiment(function_path: str, settings: object) -> int:
    """Import and call "module:function" under `tokenmixers.experiments`. The status is 1 if every run diverged."""
    results = pkgutil.resolve_name(f"tokenmixers.experiments.{function_path}")(settings)
    return 0 if results["runs"] else 1


def run_atem(settings: AtemSettings) -> int:
    if isinstance(settings.command, CompareSettings):
        return run_experiment("atem.compare:compare", settings.command)
    if isinstance(settings.command, EvaluateSettings):
        return run_experiment("atem.evaluate:evaluate", settings.command)
    from tokenmixers.experiments.atem.commands import decode_video, encode_video

    if isinstance(settings.command, EncodeSettings):
        encode_video(settings.command, create_console())
    else:
        decode_video(settings.command, create_console())
    return 0


COMMANDS: dict[type, tuple[str, Callable[[Any], int]]] = {
    ListSettings: ("list", run_list),
    CheckSettings: ("check", run_check),
    BenchSettings: ("bench", run_bench),
    AtemSettings: ("atem", run_atem),
    VisionSettings: ("vision", partial(run_experiment, "vision.compare:compare_mixers")),
    GroupsSettings: ("groups", partial(run_experiment, "tasks.groups.compare:compare_mixers")),
    CoinflipSettings: ("coinflip", partial(run_experiment, "tasks.coinflip.compare:compare_mixers")),
    RecallSettings: ("recall", partial(run_experiment, "tasks.recall.compare:compare_mixers")),
    LMSettings: ("lm", partial(run_experiment, "tasks.lm.compare:compare_mixers")),
}
"""For each settings class, the subcommand's name and a function from the settings to the exit status."""


DESCRIPTION = "Test, time and compare token mixers. --version prints the installed version."
PLUGIN_HELP = (
    "Every command takes --plugin FILE, which imports a Python file that registers mixers. It may be repeated."
)


def split_plugin_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the values of --plugin, which may be anywhere on the command line, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--plugin", action="append", default=[])
    try:
        namespace, other_arguments = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError("--plugin takes the path of a Python file.") from error
    return namespace.plugin, other_arguments


def parse_settings(arguments: Sequence[str]) -> object:
    subcommands: list[Any] = [Annotated[cls, tyro.conf.subcommand(name)] for cls, (name, _) in COMMANDS.items()]
    settings = tyro.cli(
        reduce(operator.or_, subcommands),
        prog="tokenmixers",
        description=f"{DESCRIPTION} {PLUGIN_HELP}",
        args=arguments,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.OmitSubcommandPrefixes),
    )
    if isinstance(settings, TaskSettings):  # Parse again, now that the preset's defaults are known.
        required = {field.name: getattr(settings, field.name) for field in fields(settings) if field.default is MISSING}
        defaults = type(settings)(**required, preset=settings.preset)
        return tyro.cli(type(settings), args=arguments[1:], default=defaults)
    return settings


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand. Invalid input gives a one-line error and the exit status 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments) == ["--version"]:
        print(f"tokenmixers {__version__}")
        return 0
    try:
        plugin_paths, arguments = split_plugin_arguments(arguments)
        settings = parse_settings(arguments)
        _, run_command = COMMANDS[type(settings)]
        with add_plugin_files(plugin_paths):
            load_plugin_files()
            return run_command(settings)
    except (UsageError, OSError) as error:
        message = str(error)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in EXTRA_PACKAGES:
            raise
        message = str(create_missing_extra_error("This command", error.name, "experiments"))
    except KeyboardInterrupt:
        return 130
    print(f"error: {message}", file=sys.stderr)
    return 2

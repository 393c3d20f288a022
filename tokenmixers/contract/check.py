"""The conformance check, which runs the contract's rules on a mixer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tokenmixers.contract.mixer_under_test import DEFAULT_LENGTH, SEQUENCE, MixerUnderTest, RuleViolation
from tokenmixers.contract.rules import RULES, Rule
from tokenmixers.errors import UsageError, create_unknown_name_error, require_int
from tokenmixers.mixers import Mixer, validate_option_names
from tokenmixers.mixers.spec import MixerSpec
from tokenmixers.utils.devices import resolve_device


class ContractError(AssertionError):
    """A mixer violates the contract. The message lists each violated rule."""


@dataclass(frozen=True)
class RuleResult:
    """The result of one rule in one direction. `failure` is the error message, or None if the rule holds."""

    rule: str
    causal: bool
    failure: str | None
    skip_reason: str | None = None
    """Why the rule could not be checked, such as a missing package."""

    def __str__(self) -> str:
        message = self.failure or self.skip_reason
        return f"{self.rule} (causal={self.causal})" + (f": {message}" if message else "")


def check_mixer(
    mixer: str | type[Mixer],
    device: str | torch.device = "cpu",
    compile_backend: str = "aot_eager",
    length: int = DEFAULT_LENGTH,
    **options: Any,
) -> list[RuleResult]:
    """Test a registered name, a spec or a `Mixer` subclass against the contract, in each direction that it declares.

    Args:
        compile_backend: The back end for `torch.compile`. The default traces both passes and needs no C++ compiler.
        length: The token count of the long inputs. It should exceed the mixer's chunk and window sizes.
        **options: The mixer's options.

    Raises:
        ContractError: If the mixer violates any rule.
    """
    results = list(run_checks(mixer, device, compile_backend, length, **options))
    if failures := [str(result) for result in results if result.failure]:
        name = mixer if isinstance(mixer, str) else mixer.get_label()
        raise ContractError("\n  ".join([f"{name} violates the mixer contract:", *failures]))
    return results


def run_checks(
    mixer: str | type[Mixer],
    device: str | torch.device = "cpu",
    compile_backend: str = "aot_eager",
    length: int = DEFAULT_LENGTH,
    **options: Any,
) -> Iterator[RuleResult]:
    """Yield the results of `check_mixer` one by one, without raising for a violated rule."""
    cls = mixer
    if isinstance(mixer, str):
        dim_and_causal = {name: options.pop(name) for name in ("dim", "causal") if name in options}
        spec = MixerSpec.from_text(mixer).merge_options(options)
        cls, options = spec.mixer_class, spec.options | dim_and_causal
    if not (isinstance(cls, type) and issubclass(cls, Mixer)):
        raise UsageError(f"mixer must be a name or a Mixer subclass, not an instance; got {mixer!r}.")
    validate_option_names(options, [cls])
    require_int(SEQUENCE.length, length=length)
    if compile_backend not in (backends := torch.compiler.list_backends(exclude_tags=())):
        raise create_unknown_name_error("compile back end", compile_backend, backends)
    device, dim = resolve_device(device), options.pop("dim", 32)
    options |= cls.get_grid_options(2)  # Videos are checked with a mixer of their own, so both ranks are covered.
    directions = [True] * cls.capabilities.causal + [False] * cls.capabilities.bidirectional
    for causal in [options.pop("causal")] if "causal" in options else directions:
        case = MixerUnderTest(cls, options, dim, causal, device, torch.float32, compile_backend, length)
        for rule in RULES:
            if rule.is_applicable(case):
                skip_reason = rule.find_skip_reason()
                yield RuleResult(rule.name, causal, None if skip_reason else _run_rule(rule, case), skip_reason)


def _run_rule(rule: Rule, case: MixerUnderTest) -> str | None:
    """Return the failure message, or None if the rule holds."""
    has_float64 = rule.uses_float64 and case.device.type != "mps"
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            for dtype in (torch.float64, torch.float32) if has_float64 else (torch.float32,):
                rule.check(replace(case, dtype=dtype))
    except RuleViolation as violation:
        return str(violation)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return None

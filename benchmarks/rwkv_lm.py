"""Times the RWKV language models at the 0.1B size, with random weights, which do not affect the time.

On a CPU, the peer is the `rwkv` package in float32, with and without TorchScript. It must give the same logits.
On CUDA, the peer is `generate` without its CUDA graph, in bfloat16. It must give the same tokens. The time there is
that of the whole call, including the prompt and the graph's capture.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from script import ScriptSettings, run_script
from torch import Tensor

from tokenmixers.bench.rows import TOKENMIXERS, ResultRow, create_row
from tokenmixers.bench.rwkv_peer import create_random_weights, load_package_model
from tokenmixers.bench.timing import Implementation, Timer
from tokenmixers.integrations.rwkv import RWKVConfig, RWKVLanguageModel, load_rwkv
from tokenmixers.utils.devices import resolve_device

GOOSE_RANKS = {"decay_rank": 64, "rate_rank": 64, "value_rank": 32, "gate_rank": 128}
MAX_LOGIT_DIFFERENCE = 1e-4

Forward = Callable[[list[int], Any], tuple[Tensor, Any]]
"""From tokens and a state to the last token's logits and the next state."""


@dataclass(frozen=True, kw_only=True)
class Settings(ScriptSettings):
    """Time RWKV language models against the rwkv package on a CPU, or with and without a CUDA graph."""

    device: Literal["cpu", "cuda"] = "cpu"
    versions: tuple[int, ...] = (4, 5, 6, 7)
    prompt: int = 1024
    """On a CPU, the length of the prefill."""
    steps: int = 16
    """On a CPU, the tokens in each sample of the token-by-token case."""
    new_tokens: int = 256
    """On CUDA, the tokens generated for each prompt."""
    batch_sizes: tuple[int, ...] = (1, 64)
    """On CUDA, the numbers of prompts."""
    rounds: int = 5


def create_config(version: int) -> RWKVConfig:
    return RWKVConfig(version, **GOOSE_RANKS if version == 7 else {})


def stream_tokens(model: RWKVLanguageModel, tokens: list[int], state: Any) -> tuple[Tensor, Any]:
    logits, state = model.stream(torch.tensor([tokens]), state, last_only=True)
    return logits.flatten(), state


def create_prefill_run(forward: Forward, tokens: list[int]) -> Callable[[], Tensor]:
    return lambda: forward(tokens, None)[0]


def create_decode_run(forward: Forward, tokens: list[int]) -> Callable[[], Tensor]:
    """One call for each token. Each run continues from the state of the previous run."""
    state = None

    def decode_tokens() -> Tensor:
        nonlocal state
        for token in tokens:
            logits, state = forward([token], state)
        return logits

    return decode_tokens


def measure_against_package(version: int, settings: Settings) -> Iterator[list[ResultRow]]:
    config, timer = create_config(version), Timer(min_rounds=settings.rounds, clock=settings.clock)
    with tempfile.TemporaryDirectory() as directory:
        torch.save(create_random_weights(config), path := Path(directory) / "model.pth")
        forwards: dict[tuple[str, str], Forward] = {(TOKENMIXERS, ""): partial(stream_tokens, load_rwkv(path))}
        forwards["rwkv", "TorchScript"] = load_package_model(path, version, jit=True).forward
        if version != 7:
            forwards["rwkv", "eager"] = load_package_model(path, version).forward
    cases = (("token by token", create_decode_run, settings.steps), ("prefill", create_prefill_run, settings.prompt))
    for pass_name, create_run, length in cases:
        tokens = torch.randint(config.vocab_size, (length,)).tolist()
        implementations = [
            Implementation(name, create_run(f, tokens), setting) for (name, setting), f in forwards.items()
        ]
        # With the harness's two calls, this call also completes TorchScript's profiling and optimisation.
        logits = torch.stack([implementation.run() for implementation in implementations])
        torch.testing.assert_close(logits, logits[0].expand_as(logits), atol=MAX_LOGIT_DIFFERENCE, rtol=0)
        case_row = create_row("RWKV", f"{pass_name}, {length} tokens", f"version {version}", f"version {version}")
        yield timer.measure_implementations(case_row, implementations)


def measure_against_eager(version: int, settings: Settings) -> Iterator[list[ResultRow]]:
    """Top-p sampling from prompts of 16 tokens."""
    with torch.device(resolve_device("cuda")):
        weights = create_random_weights(config := create_config(version))
    model = load_rwkv(weights, dtype=torch.bfloat16, device="cuda")

    def generate_tokens(prompts: Tensor, cuda_graph: bool) -> list[list[int]]:
        generator = torch.Generator("cuda").manual_seed(0)
        return model.generate(prompts, settings.new_tokens, top_p=0.9, generator=generator, cuda_graph=cuda_graph)

    for batch_size in settings.batch_sizes:
        prompts = torch.randint(config.vocab_size, (batch_size, 16))
        graph = Implementation(TOKENMIXERS, partial(generate_tokens, prompts, True))
        eager = Implementation("tokenmixers, no graph", partial(generate_tokens, prompts, False), is_slow=True)
        if graph.run() != eager.run():
            raise SystemExit(f"The graph changes the tokens with version={version} and batch_size={batch_size}.")
        pass_name, shape = f"generate, {batch_size} x {settings.new_tokens} tokens", f"version {version}"
        case_row = create_row("RWKV", pass_name, shape, shape, "cuda", torch.bfloat16)
        yield Timer(min_rounds=settings.rounds, device="cuda").measure_implementations(case_row, [graph, eager])


@torch.no_grad()
def measure_cases(settings: Settings) -> Iterator[list[ResultRow]]:
    measure_version = measure_against_eager if settings.device == "cuda" else measure_against_package
    for version in settings.versions:
        yield from measure_version(version, settings)


if __name__ == "__main__":
    run_script(Settings, measure_cases)

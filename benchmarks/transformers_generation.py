"""Times generation with a transformers model, and with a copy in which every second attention layer is a mixer.

The mixers are untrained, which does not affect the time. Peak memory is that of the prefill, without the weights.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from script import ScriptSettings, run_script
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, PreTrainedModel

from tokenmixers import swap_mixers
from tokenmixers.bench.rows import TOKENMIXERS, ResultRow, create_row
from tokenmixers.bench.timing import Implementation, Timer
from tokenmixers.utils.devices import resolve_device
from tokenmixers.utils.torch_private import tree_leaves


@dataclass(frozen=True, kw_only=True)
class Settings(ScriptSettings):
    """Time the prefill and greedy decoding of a hybrid beside the original model, in float32 at batch size 1."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    mixer: str = "goose"
    lengths: tuple[int, ...] = (512, 8192)
    """The prompt lengths."""
    steps: int = 8
    """The tokens in each sample of the decoding case."""
    device: str = "cpu"


class GreedyDecoder:
    """Keeps the cache between calls, so that decoding is timed without the prefill."""

    def __init__(self, model: PreTrainedModel, prompt: Tensor, step_count: int) -> None:
        self.model, self.prompt, self.step_count = model, prompt, step_count

    def run_prefill(self) -> None:
        self.cache = None
        self.process_tokens(self.prompt)

    def decode_tokens(self) -> None:
        for _ in range(self.step_count):
            self.process_tokens(self.next_token)

    def process_tokens(self, token_ids: Tensor) -> None:
        output = self.model(token_ids, cache=self.cache, use_cache=True, logits_to_keep=1)
        self.cache, self.next_token = output.cache, output.logits.argmax(-1)


def format_cache_size(cache: Cache) -> str:
    leaves = tree_leaves([vars(layer) for layer in cache.layers])
    return f"cache of {sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor)) / 2**20:.1f} MiB"


@torch.no_grad()
def measure_cases(settings: Settings) -> Iterator[list[ResultRow]]:
    device = resolve_device(settings.device)
    original = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32).to(device)
    hybrid = swap_mixers(copy.deepcopy(original), settings.mixer, depths=slice(1, None, 2))
    for model in (original, hybrid):  # The first call loads the kernels, which would count towards the peak memory.
        model.generate(torch.ones(1, 16, dtype=torch.long, device=device), max_new_tokens=2)
    timer = Timer(clock=settings.clock, device=str(device))
    for length in settings.lengths:
        prompt = torch.randint(original.config.vocab_size, (1, length), device=device)
        models = {TOKENMIXERS: hybrid, "original": original}
        decoders = {name: GreedyDecoder(model, prompt, settings.steps) for name, model in models.items()}
        subject, shape = f"half {settings.mixer}", f"{length} tokens"
        prefills = [Implementation(name, decoder.run_prefill, is_slow=True) for name, decoder in decoders.items()]
        rows = timer.measure_implementations(create_row(subject, "prefill", shape, shape, str(device)), prefills)
        yield rows
        cache_sizes = {name: format_cache_size(decoder.cache) for name, decoder in decoders.items()}
        for row in rows:  # The harness's table has neither the cache size nor a peer's peak memory.
            print(f"{row.implementation}, {shape}: peak of {row.peak_mib} MiB, {cache_sizes[row.implementation]}")
        decodings = [Implementation(name, decoders[name].decode_tokens, size) for name, size in cache_sizes.items()]
        case_row = create_row(subject, f"decode {settings.steps} tokens", shape, shape, str(device))
        yield timer.measure_implementations(case_row, decodings)


if __name__ == "__main__":
    run_script(Settings, measure_cases)

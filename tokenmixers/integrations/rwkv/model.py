"""The language model: an embedding, a `MixerStack` of time mix and channel mix, and a head."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tokenmixers.errors import require_bool, require_int
from tokenmixers.integrations.rwkv.checkpoint.layout import to_official_layout
from tokenmixers.integrations.rwkv.checkpoint.saving import is_representable, validate_settings, write_checkpoint
from tokenmixers.integrations.rwkv.checkpoint.validation import validate_shapes
from tokenmixers.integrations.rwkv.config import OFFICIAL_NORM_EPS, TIME_MIXES, RWKVConfig, validate_dtype
from tokenmixers.integrations.rwkv.cuda_graph import is_capturable
from tokenmixers.integrations.rwkv.decode_step import stream_stack
from tokenmixers.integrations.rwkv.generation import TokenDecoder, select_rows
from tokenmixers.integrations.rwkv.inputs import convert_state, get_state_batch_size, prepare_tokens, validate_state
from tokenmixers.integrations.rwkv.prompts import (
    Prompts,
    parse_generators,
    parse_prompts,
    parse_token_ids,
    read_prompts,
)
from tokenmixers.integrations.rwkv.sampling import SamplingNoise, TokenSampler
from tokenmixers.mixers.base import State, zero_masked
from tokenmixers.mixers.rwkv.layer import create_projection, init_orthogonal
from tokenmixers.mixers.stack import MixerStack
from tokenmixers.utils.devices import resolve_device
from tokenmixers.utils.modules import Embedding
from tokenmixers.utils.torch_private import tree_map


class RWKVLanguageModel(nn.Module):
    """Token ids (B, T) -> logits (B, T, vocabulary). Create one with `create_rwkv` or `load_rwkv`.

    The papers are those of `RWKV4`, `Eagle`, `Finch` and `Goose`.
    """

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self.config = config
        self.emb = Embedding.from_pretrained(torch.empty(config.vocab_size, config.dim), freeze=False)
        self.ln0 = nn.LayerNorm(config.dim, eps=config.norm_eps)
        self.stack = MixerStack(
            partial(TIME_MIXES[config.version].from_site, **config.get_mixer_options()),
            config.dim,
            config.depth,
            channel_mix=f"rwkv{config.version}",
            mlp_ratio=config.hidden and config.hidden / config.dim,
        )
        block: Any
        for block in self.stack.blocks:
            block.norm1.eps = block.norm2.eps = config.norm_eps
        self.ln_out = nn.LayerNorm(config.dim)
        self.head = create_projection(config.dim, config.vocab_size)
        self.emb.set_initializer("weight", partial(nn.init.uniform_, a=-1e-4, b=1e-4))
        head_gain = 0.5 * math.sqrt(max(1, config.vocab_size / config.dim))
        self.head.set_initializer("weight", partial(init_orthogonal, gain=head_gain))
        # The source checkpoint's dtypes and unused tensors, by official name, which `save` writes back.
        self.stored_dtypes: dict[str, torch.dtype] = {}
        self.unused_weights: dict[str, Tensor] = {}

    def forward(
        self, tokens: Tensor, mask: Tensor | None = None, last_only: bool = False, seq_idx: Tensor | None = None
    ) -> Tensor:
        """The logits of the token that follows each of `tokens`.

        Args:
            tokens: integers (B, T).
            mask: bool (B, T), True on valid tokens. Padding may hold any id, affects nothing, and gets logits of 0.
            last_only: return (B, vocabulary), for each row's last valid token. The head skips the other tokens.
            seq_idx: integers (B, T) for packed texts. A new value starts a new text, which gets the logits that it
                would get alone.
        """
        require_bool(last_only=last_only)
        x = self.stack(self._embed_tokens(tokens, mask), mask, seq_idx=seq_idx)
        return self.head(self._compute_last_hidden(x, mask, None) if last_only else zero_masked(self.ln_out(x), mask))

    def stream(
        self, tokens: Tensor, state: State | None = None, mask: Tensor | None = None, last_only: bool = False
    ) -> tuple[Tensor, State]:
        """`forward` on the next chunk (B, T) of a text. Returns the logits and a new state; None starts a text."""
        require_bool(last_only=last_only)
        x, state = self._stream_hidden(tokens, state, mask)
        return self.head(state["hidden"] if last_only else zero_masked(self.ln_out(x), mask)), state

    def read(self, tokens: Tensor, state: State | None = None, mask: Tensor | None = None) -> State:
        """The state of `stream`, without the logits."""
        return self._stream_hidden(tokens, state, mask)[1]

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int,
        *,
        mask: Tensor | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        stop_tokens: int | Iterable[int] = (),
        state: State | None = None,
        return_state: bool = False,
        cuda_graph: bool | None = None,
    ) -> Any:
        """Continue a batch of prompts.

        Args:
            prompts: B sequences of ids, of any lengths, or an integer tensor (B, T).
            max_new_tokens: the maximum number of tokens for each prompt.
            mask: bool (B, T), True on the valid tokens of a tensor of prompts.
            temperature: 0 is greedy. The default is 0, or 1 if `top_k`, `top_p` or `generator` is given.
            top_k: sample only from the k most probable tokens.
            top_p: of those, sample only from the smallest set whose probability reaches p.
            generator: one for the batch, or one for each prompt, whose tokens then do not depend on the other prompts.
            stop_tokens: a row ends with the first of these that it generates.
            state: the context before the prompts, from `stream`, `read` or `generate`. With it a prompt may be empty.
                A state of one row is shared by all prompts.
            return_state: also return the state after each row's last new token.
            cuda_graph: whether to replay each decoding step from a CUDA graph. By default this is done on CUDA if the
                state has a fixed size and the model has no hook or third-party module. True overrides the latter.

        Returns:
            A list of new ids for each prompt. With `return_state`, a tuple of that and the state.
        """
        require_int(0, max_new_tokens=max_new_tokens)
        require_bool(return_state=return_state)
        if cuda_graph is not None:
            require_bool(cuda_graph=cuda_graph)
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None and generator is None else 1.0
        sampler, vocab_size, embedding = (
            TokenSampler(temperature, top_k, top_p),
            self.config.vocab_size,
            self.emb.weight,
        )
        rows = parse_prompts(prompts, mask, vocab_size)
        stop_values = [stop_tokens] if isinstance(stop_tokens, Integral) else stop_tokens
        stop_ids = set(parse_token_ids(stop_values, "stop_tokens", vocab_size))
        generators = parse_generators(generator, len(rows))
        if state is not None:
            if get_state_batch_size(state) == 1 < len(rows):
                state = select_rows(state, [0] * len(rows))
            validate_state(state, len(rows), self.config.dim)

        with torch.inference_mode():
            state = read_prompts(self.read, rows, state, embedding.device)
            noise = SamplingNoise(generators, embedding) if temperature else None
            decoder = TokenDecoder(self, len(rows), sampler, noise, stop_ids, max_new_tokens, return_state)
            state = decoder.decode(state, cuda_graph, embedding.is_cuda and is_capturable(self))
        if not return_state:
            return decoder.tokens
        with torch.no_grad():  # Copied outside inference mode, so that training can continue from the state.
            return decoder.tokens, tree_map(torch.clone, state)

    def get_official_views(self) -> dict[str, Tensor]:
        """Views of the model's tensors, under their official names and in their official shapes."""
        head_count = getattr(self.stack.blocks[0].mixer, "num_heads", 1)
        return to_official_layout(self.state_dict(), self.config.version, head_count)

    def official_weights(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """A copy of the weights on the CPU, with the official names and shapes.

        Args:
            dtype: None rounds nothing. It selects the source checkpoint's dtypes if those still represent every value,
                and otherwise the model's.

        Raises:
            UsageError: if the model was altered in a way that the official format cannot store.
        """
        if dtype is not None:
            validate_dtype(dtype)
        with torch.device("meta"):
            reloaded_model = type(self)(replace(self.config, norm_eps=OFFICIAL_NORM_EPS))
        views, stored_dtypes = self.get_official_views(), self.stored_dtypes
        validate_shapes(views, reloaded_model.get_official_views(), "The model was altered, and")
        validate_settings(self, reloaded_model)
        if dtype or not stored_dtypes or not all(is_representable(x, stored_dtypes[name]) for name, x in views.items()):
            stored_dtypes = {}
        return {
            name: x.to("cpu", dtype or stored_dtypes.get(name), copy=True, memory_format=torch.contiguous_format)
            for name, x in (views | self.unused_weights).items()
        }

    def save(self, path: str | PathLike[str], dtype: torch.dtype | None = None) -> None:
        """Write `official_weights(dtype)` to a .pth or .safetensors file. An existing file is replaced atomically."""
        write_checkpoint(self.official_weights(dtype), Path(path).expanduser())

    def _embed_tokens(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        return self.ln0(self.emb(prepare_tokens(tokens, mask, self.emb.weight)))

    def _stream_hidden(self, tokens: Tensor, state: State | None, mask: Tensor | None) -> tuple[Tensor, State]:
        x, blocks, previous_hidden = self._embed_tokens(tokens, mask), None, None
        if state is not None:
            validate_state(state, len(x), self.config.dim)
            state = convert_state(state, x)
            blocks, previous_hidden = state["blocks"], state["hidden"]
        x, blocks = stream_stack(self.stack, x, blocks, mask)
        return x, {"blocks": blocks, "hidden": self._compute_last_hidden(x, mask, previous_hidden)}

    def _compute_last_hidden(self, x: Tensor, mask: Tensor | None, previous_hidden: Tensor | None) -> Tensor:
        """The head's input (B, C) at each row's last valid token. A row with none gets `previous_hidden`, or 0."""
        if mask is None:
            return self.ln_out(x[:, -1])
        last = mask.cumsum(1).argmax(1)
        hidden = self.ln_out(x[torch.arange(len(x), device=x.device), last])
        return torch.where(mask.any(1, keepdim=True), hidden, 0.0 if previous_hidden is None else previous_hidden)


def create_rwkv(
    version: int | float | str,
    *,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    **sizes: Any,
) -> RWKVLanguageModel:
    """A new model with the official initialisation.

    Args:
        version: 4, 5 (or 5.2), 6 or 7, or a mixer's spec such as "goose" or "goose:head_size=32".
        dtype: float32, float64, bfloat16 or float16.
        device: the device of the parameters.
        **sizes: the fields of `RWKVConfig`. The defaults make the 0.1B model.
    """
    config = RWKVConfig.from_arguments(version, sizes)
    validate_dtype(dtype)
    with resolve_device(device):
        return RWKVLanguageModel(config).to(dtype)

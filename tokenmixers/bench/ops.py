"""Inputs for the WKV ops, and their implementations. Each peer's layout is prepared outside the timed region."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.bench.case import FLA_OP, Case, create_pass, import_optional
from tokenmixers.bench.chunked_peer import compute_chunked_wkv
from tokenmixers.bench.ggml_peer import GgmlScan
from tokenmixers.bench.rows import TOKENMIXERS
from tokenmixers.bench.settings import ONE_TOKEN
from tokenmixers.bench.timing import Implementation
from tokenmixers.ops import wkv4, wkv6, wkv7
from tokenmixers.ops.rwkv_elementwise import MIN_GOOSE_LOG_DECAY

OPS: dict[str, Callable[..., tuple[Tensor, Any]]] = {"wkv4": wkv4, "wkv6": wkv6, "wkv7": wkv7}
_MAX_COPIED_ELEMENTS = 1e10


def _create_inputs(case: Case, length: int) -> list[Tensor]:
    """Positional arguments, with decays in the ranges of the layers' initialisation."""
    batch, _, heads, size = case.shape
    if case.subject == "wkv4":
        log_decay, u = torch.randn(2, heads * size, device=case.device)
        k, v = (case.sample_normal(batch, length, heads * size) for _ in range(2))
        return [k, v, -(2 * log_decay - 2).exp(), u]
    r, k, v, noise = (case.sample_normal(batch, length, heads, size) for _ in range(4))
    if case.subject == "wkv6":
        return [r, k / size**0.5, v, -(noise - 3).exp(), torch.randn(heads, size, device=case.device)]
    key = F.normalize(k, dim=-1)
    return [r, k / size**0.5, v, MIN_GOOSE_LOG_DECAY * (noise - 2).sigmoid(), -key, key * torch.rand_like(key)]


class OpCase:
    """The inputs of one case, and its result in float64."""

    def __init__(self, case: Case) -> None:
        self.case, self.op, self.is_streaming = case, OPS[case.subject], case.pass_name == ONE_TOKEN
        self.inputs = _create_inputs(case, 1 if self.is_streaming else case.shape.length)
        self.state = self.op(*_create_inputs(case, 8), backend="reference")[1] if self.is_streaming else None
        self.dy = torch.randn_like(self.inputs[1]) if case.is_training else None
        self.expected = self._compute_expected_results() if case.is_checked else None

    def _compute_expected_results(self) -> list[Tensor]:
        def select_first_sample(x: Any) -> Any:
            return x if x is None else (x[:1] if x.dim() > 2 else x).double()

        state, dy, *inputs = map(select_first_sample, [self.state, self.dy, *self.inputs])
        return _select_per_token_results(create_pass(lambda *xs: self.op(*xs, state)[0], inputs, dy)())

    def create_implementation(
        self, name: str, function: Callable[..., Tensor], inputs: Sequence[Tensor] = (), **options: Any
    ) -> Implementation:
        run = create_pass(function, inputs or self.inputs, self.dy)
        return Implementation(
            name, run, expected=self.expected, to_expected_layout=_select_per_token_results, **options
        )

    def call_op(self, *inputs: Tensor, backend: str | None = None) -> Tensor:
        options = {} if self.op is wkv4 else {"return_state": not self.case.is_training}  # ggml always returns it.
        return self.op(*inputs, self.state, backend, **options)[0]


def _select_per_token_results(results: list[Tensor]) -> list[Tensor]:
    """Drop the parameters' gradients, which are sums over all samples."""
    return [x for x in results if x.dim() > 2]


def create_op_implementations(case: Case) -> list[Implementation]:
    op_case = OpCase(case)
    peers = _create_fla_gpu_peers(op_case) if case.device.type == "cuda" else _create_cpu_peers(op_case)
    return [op_case.create_implementation(TOKENMIXERS, op_case.call_op), *peers]


def _create_cpu_peers(op_case: OpCase) -> Iterator[Implementation]:
    case, (_, length, _, size) = op_case.case, op_case.case.shape
    # The token loop saves about four states for each token.
    memory_reason = "" if op_case.op is wkv4 else _get_memory_skip_reason(op_case, 4 * size)
    loop = partial(op_case.call_op, backend="reference")
    yield op_case.create_implementation("token loop", loop, is_slow=True, skip_reason=memory_reason)
    if op_case.op is wkv4:
        yield from _create_transformers_peer(op_case)
        return
    if case.dtype != torch.float32:
        return
    if not case.is_training and (ggml := import_optional("ggml")):
        skip_reason = "" if size % 64 == 0 else "its vector loops are written for head sizes like 64"
        yield Implementation(
            "ggml", GgmlScan(ggml, op_case.inputs, op_case.state), expected=op_case.expected, skip_reason=skip_reason
        )
    if not op_case.is_streaming:
        for chunk_size in _select_chunk_sizes(length):
            function, setting = partial(compute_chunked_wkv, chunk_size=chunk_size), f"chunk {chunk_size}"
            yield op_case.create_implementation("chunked PyTorch", function, setting=setting, is_slow=True)
        yield from _create_fla_cpu_peer(op_case)


def _get_memory_skip_reason(op_case: OpCase, copies: int) -> str:
    """The skip reason, if any, for a peer that saves `copies` input-sized tensors for its backward pass."""
    saved_bytes = copies * op_case.inputs[0].nbytes * op_case.case.is_training
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 << 30
    return "its backward pass needs more memory than the machine has" if saved_bytes > 0.75 * memory else ""


def _get_time_skip_reason(op_case: OpCase, steps: int) -> str:
    """The skip reason, if any, for a loop that indexes its inputs, and so allocates a full gradient at each step."""
    is_too_long = op_case.case.is_training and steps * op_case.inputs[0].numel() > _MAX_COPIED_ELEMENTS
    return "its backward pass grows with the square of T" if is_too_long else ""


def _create_transformers_peer(op_case: OpCase) -> Iterator[Implementation]:
    if module := import_optional("transformers.models.rwkv.modeling_rwkv"):
        state = None if op_case.state is None else op_case.state.unbind(1)
        k, v, log_w, u = op_case.inputs
        yield op_case.create_implementation(
            "transformers",
            lambda k, v, decay, u: module.rwkv_linear_attention_cpu(decay, u, k, v, state)[0],
            [k, v, (-log_w).log(), u],
            is_slow=True,
            skip_reason=_get_time_skip_reason(op_case, k.shape[1]),
        )


def _create_fla_cpu_peer(op_case: OpCase) -> Iterator[Implementation]:
    if op_case.op is wkv7 and (module := import_optional("fla.ops.generalized_delta_rule.dplr.naive")):
        _, length, _, size = op_case.case.shape
        chunk = 16 if length <= 16 else 32

        def to_heads_first(x: Tensor) -> Tensor:
            return F.pad(x.transpose(1, 2), (0, 0, 0, -length % chunk)).contiguous()

        def run_scan(r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return module.dplr_chunkwise(r * size**0.5, k, v, a, b, log_w, chunk_size=chunk)[0]

        dy = None if op_case.dy is None else to_heads_first(op_case.dy)
        yield Implementation(
            "fla dplr_chunkwise",
            create_pass(run_scan, [to_heads_first(x) for x in op_case.inputs], dy),
            expected=op_case.expected,
            to_expected_layout=lambda results: [x[:, :, :length].transpose(1, 2) for x in results],
            is_slow=True,
            skip_reason=_get_time_skip_reason(op_case, 10 * length // chunk)
            or _get_memory_skip_reason(op_case, 12 * chunk),
        )


def _create_fla_gpu_peers(op_case: OpCase) -> Iterator[Implementation]:
    case = op_case.case
    if not (case.includes_fla and (fla := import_optional(f"fla.ops.rwkv{case.subject[-1]}"))):
        return
    options = {"scale": 1.0, "initial_state": op_case.state, "output_final_state": not case.is_training}

    def create_peer(function_name: str, setting: str = "", **arguments: Any) -> Implementation:
        function = partial(getattr(fla, function_name), **options, **arguments)

        def run_scan(r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, *others: Tensor) -> Tensor:
            return (function(r, k, v, log_w, *others) if op_case.op is wkv6 else function(r, log_w, k, v, *others))[0]

        return op_case.create_implementation(FLA_OP, run_scan, setting=function_name + setting)

    if op_case.op is wkv4:
        k, v, log_w, u = op_case.inputs
        # fla concatenates the initial state with every token's state, so a float32 one would double that copy.
        state: Any = wkv4(k[:, :0], v[:, :0], log_w, u)[1] if op_case.state is None else op_case.state
        state = state[:, :, None].to(state.dtype if op_case.is_streaming else k.dtype)
        inputs = [k, v, (-log_w).log(), u]
        yield op_case.create_implementation(
            FLA_OP, lambda k, v, w, u: fla.fused_recurrent_rwkv4(w, u, k, v, state)[0], inputs
        )
    elif op_case.op is wkv6:
        yield create_peer("fused_recurrent_rwkv6")
        if not op_case.is_streaming:
            yield create_peer("chunk_rwkv6")
    else:
        if not case.is_training:  # It has no backward pass.
            yield create_peer("fused_recurrent_rwkv7")
        for chunk_size in () if op_case.is_streaming else _select_chunk_sizes(case.shape.length):
            if chunk_size == 16 and case.shape.length > 4096:  # It would take over 256 sequential steps.
                continue
            for disable_recompute in (False, True) if case.is_training else (False,):
                sweep = {"chunk_size": chunk_size, "disable_recompute": disable_recompute}
                yield create_peer("chunk_rwkv7", f" {sweep}", safe_gate=True, lower_bound=MIN_GOOSE_LOG_DECAY, **sweep)


def _select_chunk_sizes(length: int) -> list[int]:
    """Omits chunks that are mostly padding."""
    return [size for size in (16, 32, 64) if size < 2 * max(length, 16)]

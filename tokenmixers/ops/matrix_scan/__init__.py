"""The code that wkv6 and wkv7 share: a (K, V) state for each head, masks, both directions, and their kernels.

Every form takes (r, k, v, log_w, u, a, b, state, mask, bidirectional, return_state, seq_idx). wkv6 has u, and wkv7 has
a and b. r, k, v, a and b have one dtype, u and the state are at least float32, and log_w has either dtype. seq_idx is
int32, from `normalize_seq_idx`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.backends import Backend
from tokenmixers.ops.define import Op
from tokenmixers.ops.matrix_scan.chunked import CausalScan, limit_memory
from tokenmixers.ops.scan_order.boundaries import find_resets
from tokenmixers.ops.sequence_ids import normalize_seq_idx
from tokenmixers.ops.tensors import Shape, cast_floating, create_empty_output, get_compute_dtype, zero_masked
from tokenmixers.ops.validation import check_log_decay, check_mask, check_rank, check_shapes, check_state
from tokenmixers.ops.verification import ProbeSampler

TRITON_MAX_KEY_SIZE = 256


def _find_starts(seq_idx: Tensor | None, reverse: bool) -> Tensor | None:
    """Bool (B, T) in the order of the scan: whether a token is in another sequence than the preceding token."""
    return None if seq_idx is None else find_resets(seq_idx.flip(1) if reverse else seq_idx)


def _add_options(scan: CausalScan) -> Callable[..., list[Tensor]]:
    """`scan` with a mask, packed sequences, a second direction, an optional state, and an optionally constant decay."""

    def scan_with_options(
        r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, u: Tensor | None, a: Tensor | None, b: Tensor | None,
        state: Tensor | None, mask: Tensor | None, bidirectional: bool, return_state: bool,
        seq_idx: Tensor | None = None,
    ) -> list[Tensor]:  # fmt: skip
        # A token whose inputs are all 0 leaves the state unchanged, and its output is 0.
        r, k, v, log_w, a, b = (zero_masked(x, mask) for x in (r, k, v, log_w.expand(r.shape), a, b))
        tokens = [x for x in (r, k, v, log_w, a, b) if x is not None]
        bonus = [] if u is None else [u]
        initial_state = r.new_zeros(_get_state_shape(r, v)) if state is None else state
        y, state = scan(*tokens, *bonus, initial_state, is_start=_find_starts(seq_idx, reverse=False))
        if bidirectional:
            is_start = _find_starts(seq_idx, reverse=True)
            y_reversed, _ = scan(*(x.flip(1) for x in tokens), *bonus, initial_state, is_start=is_start)
            current_token = (r * k if u is None else r * u * k).sum(-1, keepdim=True) * v
            y = y + y_reversed.flip(1) - current_token
        return [y, state] if return_state else [y]

    return scan_with_options


def _get_state_shape(r: Tensor, v: Tensor) -> tuple[int, ...]:
    return r.shape[0], r.shape[2], r.shape[3], v.shape[3]


def _get_output_shapes(r: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Shape]:
    *_, return_state, _ = arguments
    return [v.shape, _get_state_shape(r, v)] if return_state else [v.shape]


def _find_unsupported(backend: Backend, r: Tensor, *_: object) -> str | None:
    if backend == "triton" and r.shape[3] > TRITON_MAX_KEY_SIZE:
        return f"supports a key size K of at most {TRITON_MAX_KEY_SIZE}, got {r.shape[3]}"
    return None


def _create_probe(sampler: ProbeSampler, r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, *_: object) -> list[Any]:
    """Sample 0 has weak decay. Sample 1 has strong decay in its middle third, which takes another code path."""
    length, heads, key_size, value_size = sampler.length, 2, r.shape[3], v.shape[3]
    shape = (2, length, heads, key_size)
    if log_w.dim() == 2:
        log_w = -0.05 * sampler.sample_uniform(heads, key_size)
        log_w[-1, ::2] *= 400
    else:
        log_w = -0.05 * sampler.sample_uniform(*shape)
        log_w[1, length // 3 : 2 * length // 3 + 1, :, ::2] *= 400
    r, k = sampler.sample_normal(*shape), sampler.sample_normal(*shape) / key_size**0.5
    v, u = sampler.sample_normal(*shape[:3], value_size), sampler.sample_normal(heads, key_size)
    removal_key = F.normalize(sampler.sample_normal(*shape), dim=-1)
    a, b = -removal_key, 0.5 * sampler.sample_uniform(*shape) * removal_key
    state = sampler.sample_normal(*_get_state_shape(r, v))
    return [r, k, v, log_w, u, a, b, state, sampler.sample_mask(2), None, None, sampler.sample_seq_idx(2)]


def define_matrix_op(name: str, scan_tokens: CausalScan, scan_chunks: CausalScan) -> Op:
    return Op(
        _add_options(scan_tokens),
        name=name,
        portable=_add_options(limit_memory(scan_chunks)),
        kernels={"numba": ".cpu", "triton": ".gpu"},
        output_shapes=_get_output_shapes,
        find_unsupported=_find_unsupported,
        create_probe=_create_probe,
        schema="(Tensor r, Tensor k, Tensor v, Tensor log_w, Tensor? u, Tensor? a, Tensor? b, Tensor? state, "
        "bool bidirectional, bool return_state, bool save, str backend, Tensor? mask=None, Tensor? seq_idx=None) "
        "-> (Tensor, Tensor, Tensor)",
    )


def run_matrix_op(
    op: Op, backend: Backend | None, r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, u: Tensor | None,
    a: Tensor | None, b: Tensor | None, state: Tensor | None, mask: Tensor | None,
    bidirectional: bool, return_state: bool, seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Check the arguments that wkv6 and wkv7 share, unify the dtypes, and run `op`."""
    check_rank("v", v, "B, T, H, V")
    shape, device, dtype = r.shape, r.device, r.dtype
    check_shapes(device, "B, T, H, K", shape, k=k)
    check_shapes(device, "B, T, H, V", (*shape[:3], v.shape[3]), v=v)
    if state is not None:
        check_state(state, device, "B, H, K, V", _get_state_shape(r, v), bidirectional)
    check_mask(mask, r)
    seq_idx = normalize_seq_idx(seq_idx, mask, r)
    check_log_decay(log_w, mask)
    if other_dtypes := [x.dtype for x in (k, v, a, b) if x is not None and x.dtype != dtype]:
        dtype = functools.reduce(torch.promote_types, other_dtypes, dtype)
        r, k, v, a, b = cast_floating((r, k, v, a, b), dtype)
    state_dtype = get_compute_dtype(dtype)
    u, state = cast_floating((u, state), state_dtype)
    if log_w.dtype not in (dtype, state_dtype):
        log_w = log_w.to(state_dtype)
    return_state = return_state and not bidirectional
    arguments = (r, k, v, log_w, u, a, b, state, mask, bidirectional, return_state, seq_idx)
    backend = op.select_backend(backend, arguments)
    if r.numel() == 0 or v.numel() == 0:
        state = r.new_zeros(_get_state_shape(r, v), dtype=state_dtype) if state is None else state
        return create_empty_output(v, r, k, log_w, u, a, b), state if return_state else None
    if backend == "numba" and mask is not None:  # Its kernels take no mask.
        r, k, v, log_w, a, b = (zero_masked(x, mask) for x in (r, k, v, log_w, a, b))
        arguments = (r, k, v, log_w, u, a, b, state, None, bidirectional, return_state, seq_idx)
    outputs = op.run(backend, arguments)
    return outputs[0], outputs[1] if return_state else None

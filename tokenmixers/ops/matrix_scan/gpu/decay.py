"""The decay within a chunk, split into a factor for the token that reads and a factor for the token that writes.

r and a read the state; k and b write to it. With G the cumulative sum of log_w, a write at token s reaches wkv7's r
at token t >= s through exp(G_t - G_s). It reaches a, and wkv6's r, at t > s through exp(G_{t-1} - G_s).

In a mild chunk no |G| exceeds `max_exponent`, so exp(G_t) and exp(-G_s) serve all pairs in one product. Any other
chunk is halved recursively. Each level measures exponents from the middle of its blocks and handles the pairs that
straddle the middle, whose factors are both at most 1. The first level whose exponents are all within
`max_exponent` handles all remaining pairs too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tokenmixers.ops.gpu.precision import LOG2_E, exp
from tokenmixers.ops.matrix_scan.gpu.memory import Boundaries, KeyInputs, load_matrix
from tokenmixers.ops.matrix_scan.gpu.operands import (
    compute_remainder,
    get_pair_indices,
    keep_columns,
    sum_rows,
    to_half,
    to_operand,
)

# Keeps -inf out of the products. It changes no result, since exp of it is 0 even in float64.
_MIN_LOG_W = tl.constexpr(-1024.0)
_DISABLED = tl.constexpr(-1e30)  # An exponent that turns a factor into 0.


class KeyTiles(NamedTuple):
    """A (chunk_size, key channels) tile for each of r, a, k and b. In wkv6, a and b are unused."""

    r: tl.tensor
    a: tl.tensor
    k: tl.tensor
    b: tl.tensor


class Scores(NamedTuple):
    """(reading token, writing token) matrices. wkv6 uses only rk."""

    rk: tl.tensor
    rb: tl.tensor
    ak: tl.tensor
    ab: tl.tensor


class Level(NamedTuple):
    factors: KeyTiles
    span: tl.tensor  # selects the tokens strictly between each token and the middle of its block
    is_upper: tl.tensor  # (chunk_size, 1): whether a token is in the second half of its block
    start: tl.tensor  # (chunk_size, 1): the first token that a token is paired with
    is_last: tl.tensor


@triton.jit
def _clamp_log_w(log_w: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    clamped = tl.maximum(log_w.to(tl.float32), _MIN_LOG_W, tl.PropagateNan.ALL)
    return to_half(clamped, tl.bfloat16, CONFIG) if log_w.dtype == tl.bfloat16 else clamped


@triton.jit
def _create_factors(inclusive: tl.tensor, exclusive: tl.tensor, write: tl.tensor, CONFIG: tl.constexpr) -> KeyTiles:
    return KeyTiles(inclusive if CONFIG.has_removal else exclusive, exclusive, write, write)


@triton.jit
def _create_selection(record: tl.tensor, start: tl.tensor | None, stop: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """A matrix for `sum_rows`, whose rows are 1 from `start` to `stop` and otherwise 0."""
    C: tl.constexpr = CONFIG.chunk_size
    # The values are unused, so ptxas removes this load. It gives the matrix a layout with 16-byte accesses.
    like = load_matrix(record + CONFIG.record.scores, C, C, C, CONFIG)
    return keep_columns(to_half(like, tl.bfloat16, CONFIG), start, stop, CONFIG, True)


@triton.jit
def select_earlier(record: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The selection of each token's predecessors. Its transpose selects the successors."""
    return _create_selection(record, None, get_pair_indices(CONFIG)[0], CONFIG)


@triton.jit
def compute_state_factors(log_w: tl.tensor, earlier: tl.tensor, MILD: tl.constexpr, CONFIG: tl.constexpr) -> KeyTiles:
    """The decay from the start of the chunk to each read, and from each write to the end of the chunk.

    In a mild chunk the writes are measured from the start too, and the scan applies the whole chunk's decay.
    """
    if not MILD:
        log_w = _clamp_log_w(log_w, CONFIG)
    exponent = sum_rows(earlier, log_w, None, CONFIG)
    exclusive = exponent * LOG2_E
    inclusive = exclusive + log_w.to(tl.float32) * LOG2_E
    if MILD:
        factors = _create_factors(tl.exp2(inclusive), tl.exp2(exclusive), tl.exp2(-inclusive), CONFIG)
    else:
        write = exp(sum_rows(tl.trans(earlier), log_w, None, CONFIG))
        factors = _create_factors(tl.exp2(inclusive), tl.exp2(exclusive), write, CONFIG)
    return factors


@triton.jit
def mask_state_terms(tiles: KeyTiles, boundaries: Boundaries, CONFIG: tl.constexpr) -> KeyTiles:
    """Zero the rows of r and a that follow a reset in the chunk, and the rows of k and b that precede one."""
    if CONFIG.has_sequence_ids:
        tiles = KeyTiles(
            tl.where(boundaries.reads_state, tiles.r, 0.0),
            tl.where(boundaries.reads_state, tiles.a, 0.0),
            tl.where(boundaries.writes_state, tiles.k, 0.0),
            tl.where(boundaries.writes_state, tiles.b, 0.0),
        )
    return tiles


@triton.jit
def compute_level(
    log_w: tl.tensor, half: tl.tensor, record: tl.tensor, boundaries: Boundaries, CONFIG: tl.constexpr
) -> Level:
    """The level whose blocks have 2 `half` tokens. half = 0 pairs each token with itself."""
    row = get_pair_indices(CONFIG)[0]
    block_start = row & -tl.maximum(2 * half, 1)
    middle, is_upper = block_start + half, row & half != 0
    span = _create_selection(record, tl.where(is_upper, middle, row + 1), tl.where(is_upper, row, middle), CONFIG)
    log_w = _clamp_log_w(log_w, CONFIG)
    inner = sum_rows(span, log_w, None, CONFIG)
    is_last = (half == 0) | (tl.min(inner + log_w) >= -CONFIG.max_exponent)

    # Exponents are in base 2, and all choices are made for each row, so that an element costs only multiply-adds.
    sign = tl.where(is_upper, LOG2_E, -LOG2_E)
    inclusive_own = tl.where(is_upper, LOG2_E, 0.0)
    read = inner * sign + tl.where(is_last | is_upper, 0.0, _DISABLED)
    write = tl.where(is_last | ~is_upper, 0.0, _DISABLED) - inner * sign
    factors = _create_factors(
        tl.exp2(read + log_w * inclusive_own),
        tl.exp2(read + log_w * tl.where(is_upper | (half == 0), 0.0, -LOG2_E)),
        tl.exp2(write - log_w * inclusive_own),
        CONFIG,
    )
    return Level(factors, span, is_upper, tl.maximum(block_start, boundaries.sequence_start), is_last)


@triton.jit
def multiply_factors(inputs: KeyInputs, factors: KeyTiles) -> KeyTiles:
    return KeyTiles(inputs.r * factors.r, inputs.a * factors.a, inputs.k * factors.k, inputs.b * factors.b)


@triton.jit
def scale_inputs(inputs: KeyInputs, factors: KeyTiles, CONFIG: tl.constexpr) -> KeyTiles:
    """`multiply_factors`, as operands."""
    r, a, k, b = [to_operand(x, CONFIG) for x in multiply_factors(inputs, factors)]
    return KeyTiles(r, a, k, b)


@triton.jit
def compute_remainders(inputs: KeyInputs, factors: KeyTiles, CONFIG: tl.constexpr) -> KeyTiles:
    """The remainders of `scale_inputs`."""
    r, a, k, b = [compute_remainder(x, CONFIG) for x in multiply_factors(inputs, factors)]
    return KeyTiles(r, a, k, b)


@triton.jit
def mask_causal(scores: Scores, start: tl.tensor | None, is_reversed: tl.tensor, CONFIG: tl.constexpr) -> Scores:
    """Keep the writes from token `start` up to each read. The reverse direction omits a token's own k."""
    row = get_pair_indices(CONFIG)[0]
    return Scores(
        keep_columns(scores.rk, start, row + 1 - is_reversed if CONFIG.has_removal else row, CONFIG),
        keep_columns(scores.rb, start, row + 1, CONFIG),
        keep_columns(scores.ak, start, row, CONFIG),
        keep_columns(scores.ab, start, row, CONFIG),
    )

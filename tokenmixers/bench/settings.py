"""The options of `tokenmixers bench`, and its named shapes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Clock = Literal["wall", "cpu"]


class CaseShape(NamedTuple):
    batch: int
    length: int
    heads: int
    head_size: int = 64

    def __str__(self) -> str:
        return f"B{self.batch} T{self.length} H{self.heads} N{self.head_size}"


# (CPU shape, GPU shape). A mixer's width is H x N. On a CPU, H is even because ggml splits heads among threads.
SHAPES = {
    "language": (CaseShape(4, 1024, 8), CaseShape(8, 4096, 64)),
    "vision-197": (CaseShape(16, 197, 6), CaseShape(256, 197, 12)),
    "vision-3136": (CaseShape(2, 3136, 6), CaseShape(32, 3136, 3)),
    "codec-16": (CaseShape(2048, 16, 2), CaseShape(2048, 16, 12)),
    "codec-128": (CaseShape(2048, 128, 2), CaseShape(2048, 128, 12)),
    "long": (CaseShape(1, 65536, 4), CaseShape(1, 65536, 4)),
    "layer": (CaseShape(1, 4096, 8), CaseShape(8, 4096, 16)),
    "packed-short": (CaseShape(1, 512, 2), CaseShape(8, 512, 4)),
    "packed-long": (CaseShape(1, 8192, 4), CaseShape(4, 16384, 16)),
    "video-small": (CaseShape(2, 4 * 8 * 8, 2), CaseShape(32, 4 * 8 * 8, 4)),
    "video-large": (CaseShape(1, 8 * 28 * 28, 3), CaseShape(8, 8 * 28 * 28, 12)),
}
SEQUENCE_COUNTS = {"packed-short": 24, "packed-long": 16}
"""For the shapes with `seq_idx`, the number of sequences in a row."""
GRIDS = {"video-small": (4, 8, 8), "video-large": (8, 28, 28)}
_CPU_OP_SHAPES = ("language", "vision-197", "vision-3136", "codec-16", "codec-128", "long")
OP_SHAPES = {"cpu": _CPU_OP_SHAPES, "cuda": (*_CPU_OP_SHAPES, "layer")}
MIXER_SHAPES = ("layer", "vision-197", "codec-16")
FORWARD, TRAINING, ONE_TOKEN = PASSES = ("forward", "forward+backward", "one-token")


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """Time the WKV ops and mixers, in alternation with the peers that are installed."""

    out: Path | None = None
    """A new directory for rows.jsonl, tables.md and speed.png. Without it, results are only printed."""
    device: str = "cpu"
    """cpu or cuda."""
    ops: str = "wkv4,wkv6,wkv7"
    """Comma-separated ops; '' for none."""
    mixers: str = "attention,finch,goose"
    """Comma-separated mixers or specs, such as attention:window=256; '' for none."""
    shapes: str | None = None
    """Comma-separated: language, vision-197, vision-3136, codec-16, codec-128, long, layer, or BxTxHxN.
    Mixers also take packed-short, packed-long, video-small and video-large.
    By default the first six for ops (all seven on a GPU), and layer, vision-197 and codec-16 for mixers."""
    passes: str = ",".join(PASSES)
    """Comma-separated passes to time."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """By default float32 on a CPU and bfloat16 on a GPU."""
    seconds: float = 1.0
    """The minimum sampling time of each case."""
    clock: Clock = "wall"
    """cpu measures CPU time, summed over all threads, which other processes affect less than wall-clock time."""
    slow_peers: bool = True
    """Include the peers that loop in Python, which take most of the time on a CPU."""
    compile_only: bool = False
    """On a GPU, fill Triton's disk cache and time nothing, so that other work may share the GPU meanwhile."""

"""Times the video codec's decoding with streamed state, against recomputation as in VCT's public releases."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from script import ScriptSettings, run_script
from torch import Tensor

from tokenmixers.bench.rows import TOKENMIXERS, ResultRow, create_row
from tokenmixers.bench.timing import Implementation, Timer
from tokenmixers.integrations.coding import SymbolReader
from tokenmixers.integrations.vct import VCTConfig, VideoModel
from tokenmixers.integrations.vct.blocks import cut_windows, get_group_size, to_blocks
from tokenmixers.integrations.vct.cost import count_macs_per_block
from tokenmixers.integrations.vct.frames import FrameCoder
from tokenmixers.integrations.vct.model import EntropyModel
from tokenmixers.utils.torch_private import tree_map

QUANT_STEP = 16.0
BLOCKS_PER_CALL = 16  # Recomputation runs T_joint on this many blocks at a time, as the decoder does, which is faster.


@dataclass(frozen=True, kw_only=True)
class Settings(ScriptSettings):
    """Decode the third frame of a clip in both ways, from the same bytes, in float64 and with random weights."""

    preset: Literal["small", "paper"] = "small"
    mixer: str = "attention"
    width: int = 352
    height: int = 288
    repeats: int = 3
    """The number of timed rounds."""


def decode_with_state(coder: FrameCoder, payload: bytes) -> Tensor:
    """The blocks (B, b * b, C) of the next frame. It decodes on a copy of the history, so that it can be repeated."""
    coder = copy.deepcopy(coder, {id(module): module for module in (coder.entropy, coder.transform)})
    return to_blocks(coder.decode_frame(SymbolReader(payload))[0][None], coder.entropy.config.block)


def decode_by_recomputing(model: EntropyModel, previous_symbols: Tensor, payload: bytes) -> Tensor:
    """The blocks (B, b * b, C) of the frame that follows `previous_symbols` (2, h, w, C)."""
    config, reader, decoded = model.config, SymbolReader(payload), []
    symbols, is_valid = (
        cut_windows(planes, config.block, config.margin).flatten(1, 2).flatten(2, 3).double()
        for planes in (previous_symbols, torch.ones_like(previous_symbols[..., :1]))
    )
    for group in torch.arange(symbols.shape[1]).split(get_group_size(config.dim)):
        batches = group.split(BLOCKS_PER_CALL)
        log_steps = [model.compute_log_step(torch.full((len(batch),), QUANT_STEP).double()) for batch in batches]
        windows = [
            [model.encode_window(symbols[frame, batch], is_valid[frame, batch], log_step) for frame in range(2)]
            for batch, log_step in zip(batches, log_steps, strict=True)
        ]
        blocks = torch.zeros(len(group), config.block**2, config.latent_channels).double()
        for index in range(config.block**2):
            contexts = map(model.compute_context, windows, log_steps)
            context = tree_map(lambda *fields: torch.cat(fields), *contexts)
            model.decode_token(context, blocks, index, None, reader.read, recompute=True)
        decoded.append(blocks)
    reader.finish()
    return torch.cat(decoded).int()


@torch.no_grad()
def measure_cases(settings: Settings) -> Iterator[list[ResultRow]]:
    model = VideoModel(VCTConfig.preset(settings.preset, settings.mixer)).eval()
    streaming, recomputing = (count_macs_per_block(model.entropy, recompute) / 1e6 for recompute in (False, True))
    print(f"Millions of multiply-adds for each block: {streaming:,.2f} streaming, {recomputing:,.2f} recomputing")

    config, entropy, size = model.config, model.entropy.double(), (settings.height, settings.width)
    frames = torch.randint(256, (3, *size, 3), dtype=torch.uint8)
    encoder, decoder = (
        FrameCoder(entropy, model.transform, size, QUANT_STEP, get_group_size(config.dim)) for _ in range(2)
    )
    coded = [encoder.encode_frame(frame) for frame in frames]
    for frame in coded[:2]:
        decoder.decode_frame(SymbolReader(frame.payload))
    symbols = torch.stack([frame.symbols for frame in coded])
    payload, expected = coded[2].payload, to_blocks(symbols[2:], config.block)
    implementations = [
        Implementation(TOKENMIXERS, partial(decode_with_state, decoder, payload)),
        Implementation("recomputing", partial(decode_by_recomputing, entropy, symbols[:2], payload)),
    ]
    for implementation in implementations:
        torch.testing.assert_close(implementation.run(), expected)
    shape = f"{settings.width}x{settings.height}"
    case_row = create_row(f"{settings.preset}, {settings.mixer}", "decode", shape, shape, dtype=torch.float64)
    yield Timer(min_rounds=settings.repeats, clock=settings.clock).measure_implementations(case_row, implementations)


if __name__ == "__main__":
    run_script(Settings, measure_cases)

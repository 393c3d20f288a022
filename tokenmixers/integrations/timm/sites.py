"""The description of a site, which is the position of a token mixer in a model, and the layouts of its tensors."""

from dataclasses import dataclass, field

from torch import Tensor

from tokenmixers.integrations.swapping.plan import SwapSite
from tokenmixers.integrations.timm.families import Family
from tokenmixers.mixers.base import Grid


@dataclass(frozen=True)
class PlannedSite(SwapSite):
    """One token mixer of a timm model, and what a swap does with it. It adds these attributes to `SwapSite`.

    Attributes:
        grid: The (height, width) of the patch tokens at the probed input size.
        num_prefix: The number of tokens before the grid, such as class tokens.
        grid_source: The path of the convolution or NaFlex embedding that determines the grid, if the site needs one.
        needs_position: Whether replacing the module removes the model's only position encoding.
    """

    grid: Grid = (0, 0)
    num_prefix: int = 0
    grid_source: str | None = None
    needs_position: bool = False
    out_dim: int = field(default=0, repr=False)
    layout: str = field(default="", repr=False)
    is_windowed: bool = field(default=False, repr=False)
    block_path: str = field(default="", repr=False)
    family: Family = field(default=Family(""), repr=False)

    @property
    def length(self) -> int:
        return self.num_prefix + self.grid[0] * self.grid[1]

    def format_cells(self) -> dict[str, object]:
        additions = {
            "norm": self.family.norm,
            "positions": self.needs_position,
            f"projection to {self.out_dim}": self.out_dim != self.dim,
            "residual": self.family.residual,
        }
        action = " + ".join([self.mixer or "swap", *(name for name, is_added in additions.items() if is_added)])
        return {
            "depth": self.depth,
            "stage": self.stage,
            "site": self.path,
            "holds": self.holds,
            "width": self.dim or "-",
            "grid": f"{self.grid[0]}x{self.grid[1]}{' windows' * self.is_windowed}" if self.length else "-",
            "prefix": self.num_prefix,
            "plan": f"kept: {self.kept}" if self.kept else action,
        }


def get_map_size(x: Tensor, layout: str) -> Grid | None:
    """(H, W), or None for flat tokens."""
    return (x.shape[layout.index("H")], x.shape[layout.index("W")]) if "H" in layout else None


def to_tokens(x: Tensor, layout: str) -> Tensor:
    """`layout` -> (B, T, C)."""
    # Here and in `from_tokens`, the channel axis moves while H and W are separate. With a batch size of 1, the other
    # order gives strides for which PyTorch's batch norm computes wrong gradients on the CPU.
    if layout[1] == "C":
        x = x.movedim(1, -1)
    return x.flatten(1, 2) if "H" in layout else x


def from_tokens(y: Tensor, layout: str, grid: Grid) -> Tensor:
    """(B, T, C) -> `layout`."""
    if "H" in layout:
        y = y.unflatten(1, grid)
    return y.movedim(-1, 1) if layout[1] == "C" else y

"""The baseline that mixes no tokens."""

from torch import Tensor

from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops.linear import Linear


@register_mixer("identity")
class Identity(Mixer):
    """`pooling` without the pool, which measures how much a model gains from any token mixing.

    y_t = output(input(x_t))
    """

    capabilities = Capabilities(streams=True, mixes_tokens=False, exports_onnx=True)

    def __init__(self, dim: int = 512, causal: bool = True) -> None:
        super().__init__(dim, causal)
        self.input = Linear(dim, dim)
        self.output = Linear(dim, dim)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        return self.output(self.input(x)), {}

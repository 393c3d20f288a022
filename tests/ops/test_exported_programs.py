"""Programs that an earlier release exported, which call every registered op, still load and give the same values."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tokenmixers  # noqa: F401 (registers the ops)

FIXTURES = Path(__file__).parent / "fixtures"
STORED_OPS = {
    *("wkv4", "wkv6", "wkv7", "selective_scan", "diagonal_scan", "short_convolution"),
    *("relu_scan", "tanh_scan", "gru_scan"),
}


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the programs were saved by PyTorch 2.14")
@pytest.mark.parametrize("traced_for", ["inference", "training"])
def test_stored_program_reproduces_outputs_and_gradients(traced_for):
    values = sorted(load_file(FIXTURES / "values-v1.safetensors").items())
    inputs, expected_outputs, expected_gradients = (
        [x for name, x in values if name.startswith(prefix)] for prefix in ("input", "output", "gradient")
    )
    program = torch.export.load(FIXTURES / f"{traced_for}-v1.pt2")
    targets = [str(node.target).split(".") for node in program.graph.nodes]
    assert {target[1] for target in targets if target[0] == "tokenmixers"} == STORED_OPS
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    outputs = program.module()(inputs)
    torch.testing.assert_close(outputs, expected_outputs)
    torch.testing.assert_close(torch.autograd.grad(sum(y.sin().sum() for y in outputs), leaves), expected_gradients)

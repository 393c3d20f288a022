"""The portable form of the WKV ops: launch counts, memory, autocast, torch.func and export."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from wkv_cases import OPS, PER_TOKEN, TOLERANCE, assert_close, assert_matches_float64, compute_results, make_inputs

from tokenmixers.ops.matrix_scan import chunked

each_op = pytest.mark.parametrize("op", OPS)


class OpCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view
        return op(*args, **(kwargs or {}))


class PortableScan(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, inputs):
        return OPS[self.op](**inputs, backend="torch")[0]


@each_op
def test_launch_count_is_bounded_without_host_synchronization(op):
    """On the meta device, reading a value on the host raises."""
    with torch.device("meta"):
        inputs, mask = make_inputs(op, batch=1, length=4096), torch.ones(1, 4096, dtype=torch.bool)
    with OpCounter() as launches:
        OPS[op](**inputs, mask=mask, backend="torch")
    assert 0 < launches.count < 200


@each_op
@pytest.mark.parametrize("log_w", [-400.0, -torch.inf])
def test_zero_decay_factor_has_zero_gradient(op, log_w):
    inputs = make_inputs(op, batch=1, length=70, heads=1)
    is_reset = torch.rand(inputs["log_w"].shape) < 0.3
    inputs["log_w"][is_reset] = log_w
    assert is_reset.any() and not compute_results(op, inputs, "torch")["d log_w"][is_reset].any()


@pytest.mark.parametrize("with_state", [False, True])
def test_wkv4_with_masked_chunks_and_zero_decay_factor_matches_reference(with_state):
    inputs = make_inputs("wkv4", batch=3, length=150, heads=1, with_state=with_state)
    inputs["log_w"][:2] = torch.tensor([-torch.inf, 0.0])
    mask = torch.ones(3, 150, dtype=torch.bool)
    mask[0, :70] = mask[1, 14:135] = mask[2] = False
    assert_matches_float64("wkv4", inputs, "torch", mask=mask)


@pytest.mark.parametrize("op", ["eagle", "wkv7"])
def test_large_inputs_are_split_and_save_only_their_inputs(op, monkeypatch):
    monkeypatch.setattr(chunked, "MAX_SEGMENT_VALUES", 64 * 2 * 2 * 16)
    monkeypatch.setattr(chunked, "MIN_RECOMPUTED_VALUES", 1)
    inputs, saved_sizes = make_inputs(op, length=150), []
    inputs["log_w"] /= 20  # Weak decay, so that the first segment affects the last.
    assert_matches_float64(op, inputs, "torch")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_sizes.append(x.numel()), lambda _: None):
        OPS[op](**{name: x.requires_grad_() for name, x in inputs.items()}, backend="torch")
    assert max(saved_sizes) == 64 * 2 * 2 * 16 and sum(saved_sizes) < 8 * inputs["r"].numel()


@each_op
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_results_are_independent_of_autocast(op, is_compiled):
    torch.compiler.reset()
    inputs = {name: x.requires_grad_() for name, x in make_inputs(op).items()}
    scan = torch.compile(PortableScan(op), fullgraph=True, backend="aot_eager") if is_compiled else PortableScan(op)
    with torch.autocast("cpu", torch.bfloat16):
        y = scan(inputs)
    actual, expected = (
        (y, *torch.autograd.grad(y.sum(), list(inputs.values()))) for y in (y, PortableScan(op)(inputs))
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@each_op
def test_vmap_of_grad_matches_reference(op):
    inputs = make_inputs(op, batch=3, length=40, with_state=False)

    def compute_loss(v, backend=None):
        return OPS[op](**inputs | {"v": v}, backend=backend)[0].sin().sum()

    values = torch.randn(2, *inputs["v"].shape)
    actual = torch.func.vmap(torch.func.grad(compute_loss))(values)
    expected = torch.stack([torch.func.grad(compute_loss)(v, "reference") for v in values])
    assert_close({"d v": actual}, {"d v": expected}, TOLERANCE[torch.float32])


@pytest.mark.parametrize("op", ["wkv4", "wkv6", "wkv7"])
def test_static_export_contains_only_aten_ops(op):
    inputs = make_inputs(op, length=9, with_state=False)
    program = torch.export.export(PortableScan(op), (inputs,))
    assert "tokenmixers" not in str(program.graph)
    torch.testing.assert_close(program.module()(inputs), PortableScan(op)(inputs))


@each_op
def test_export_supports_dynamic_length(op):
    inputs, length = make_inputs(op, length=9), torch.export.Dim("length")
    is_per_token = {name: name in PER_TOKEN or (name == "log_w" and x.dim() == 4) for name, x in inputs.items()}
    shapes = {name: {1: length} if is_dynamic else None for name, is_dynamic in is_per_token.items()}
    exported = torch.export.export(PortableScan(op), (inputs,), dynamic_shapes=(shapes,)).module()
    longer = make_inputs(op, length=70)
    torch.testing.assert_close(exported(longer), PortableScan(op)(longer))

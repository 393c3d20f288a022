"""A training pass of a built-in mixer takes at most 100 kernel launches on a GPU, under bfloat16 autocast.

Without a GPU, the Triton path runs on fake tensors, and each Triton launch and each PyTorch op that writes memory is
counted as one. That omits the extra kernels that cuBLAS and attention launch inside one op. The CUDA test counts those.
"""

import pytest
import torch
from mixer_cases import requires_cuda
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.profiler import ProfilerActivity, profile

from tokenmixers import Site, list_mixers
from tokenmixers.mixers import get_mixer_class
from tokenmixers.ops import autograd, define
from tokenmixers.utils.torch_private import TorchDispatchMode

pytest.importorskip("triton")

from tokenmixers.ops.gpu import launch as launcher

MAX_LAUNCHES = 100
BATCH_SIZE, LENGTH, DIM = 8, 4096, 1024
NAMES = [name for name in list_mixers() if name not in ("rnn", "gru")]
# causal, has_mask, and the other arguments of the call.
LAYOUTS = {
    "causal": (True, False, {}),
    "masked": (True, True, {}),
    "bidirectional": (False, False, {}),
    "masked sequence with a prefix": (False, True, {"num_prefix": 1}),
    "masked grid with a prefix": (False, True, {"grid": (63, 65), "num_prefix": 1}),
}


class LaunchCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace != "prim" and not (
            function.is_view or "empty" in name or name in ("_unsafe_view", "promote_types")
        ):
            self.names.append(name)
        return function(*args, **kwargs or {})

    def count_triton_launch(self, kernel, *_, **__):
        self.names.append(kernel.__name__)


def create_training_pass(name, layout, device):
    """A function for one forward and backward pass of a layer after the first, which in Goose has a value residual."""
    causal, has_mask, options = LAYOUTS[layout]
    with torch.device("meta"):
        mixer = get_mixer_class(name).from_site(Site(DIM, causal, 1, 2, LENGTH, frozenset({"v_first"})))
    # Launch counts do not depend on the weights, whose initialisation is slow at this width.
    weights = {key: torch.zeros(x.shape, device=device) for key, x in mixer.state_dict().items()}
    mixer.load_state_dict(weights, assign=True)
    x = torch.ones(BATCH_SIZE, LENGTH, DIM, device=device, requires_grad=True)
    dy, v_first = (torch.ones_like(x, dtype=torch.bfloat16) for _ in range(2))
    mask = torch.ones(BATCH_SIZE, LENGTH, dtype=torch.bool, device=device) if has_mask else None

    def run_pass():
        with torch.autocast(device, torch.bfloat16):
            y = mixer(x, mask, carry={"v_first": v_first}, **options)
        torch.autograd.grad(y, [x, *mixer.parameters()], dy)

    return run_pass


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
def test_launch_count_on_fake_tensors(name, layout, monkeypatch):
    counter = LaunchCounter()
    monkeypatch.setattr(define, "get_device_backend", lambda _: "triton")
    monkeypatch.setattr(define, "is_eager", lambda _: True)
    monkeypatch.setattr(autograd, "is_eager", lambda _: True)
    monkeypatch.setattr(define, "has_plain_types", lambda _: True)
    monkeypatch.setattr(FakeTensor, "is_cpu", False)
    monkeypatch.setattr(launcher, "launch", counter.count_triton_launch)
    # Without its cache, which would pass fake tensors on to later tests.
    monkeypatch.setattr(launcher, "_get_empty", launcher._get_empty.__wrapped__)
    with FakeTensorMode(allow_non_fake_inputs=True):
        run_pass = create_training_pass(name, layout, "cpu")
        with counter:
            run_pass()
    print(f"{name}, {layout}: {len(counter.names)} launches")
    assert "mm" in counter.names
    assert len(counter.names) <= MAX_LAUNCHES, counter.names


@requires_cuda
@pytest.mark.parametrize("name", ["finch", "goose"])
def test_launch_count_on_cuda(name):
    run_pass = create_training_pass(name, "masked grid with a prefix", "cuda")
    run_pass()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run_pass()
        torch.cuda.synchronize()
    names = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    kernels = [name for name in names if not name.startswith("Memset")]
    assert 0 < len(kernels) <= MAX_LAUNCHES, kernels

"""The Numba kernels of the WKV ops, their run-time support, and the argument checks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from wkv_cases import OPS, assert_matches_float64, compute_results, make_inputs

from tokenmixers import UsageError
from tokenmixers.ops import wkv4, wkv6, wkv7
from tokenmixers.ops.cpu import launch, memory, simd
from tokenmixers.ops.matrix_scan.cpu import forward_kernel

each_op = pytest.mark.parametrize("op", OPS)


def run_python(program, **environment):
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@each_op
def test_gradients_match_finite_differences(op):
    inputs = make_inputs(op, batch=1, length=18, heads=1)
    leaves = [x.double().requires_grad_() for x in inputs.values()]
    assert torch.autograd.gradcheck(lambda *xs: OPS[op](**dict(zip(inputs, xs, strict=True))), leaves, fast_mode=True)


@each_op
def test_registered_op_passes_opcheck(op):
    inputs = {name: x.requires_grad_() for name, x in make_inputs(op).items()}
    names = (
        ("k", "v", "log_w", "u", "state", "mask") if op == "wkv4" else ("r", "k", "v", "log_w", "u", "a", "b", "state")
    )
    registered = getattr(torch.ops.tokenmixers, OPS[op].__name__).default
    results = torch.library.opcheck(registered, (*map(inputs.get, names), False, True, True, "numba"))
    assert set(results.values()) == {"SUCCESS"}


@each_op
def test_results_are_independent_of_thread_count(op, two_threads):
    inputs = make_inputs(op, batch=3, length=100, heads=3, key_size=64)
    with ThreadPoolExecutor(3) as callers:
        threaded = list(callers.map(lambda _: compute_results(op, inputs, "numba"), range(3)))
    torch.set_num_threads(1)
    single = compute_results(op, inputs, "numba")
    assert all(torch.equal(result[name], single[name]) for result in threaded for name in single)


@each_op
def test_more_than_65535_heads_match_reference(op):
    assert_matches_float64(op, make_inputs(op, batch=35_000, length=2, heads=2, key_size=2), "numba")


@each_op
def test_float32_stays_accurate_over_70_000_tokens(op):
    inputs = make_inputs(op, batch=1, length=70_000, heads=1, key_size=16)
    single, double = (
        compute_results(op, inputs, "numba"),
        compute_results(op, {name: x.double() for name, x in inputs.items()}, "numba"),
    )
    for name, expected in double.items():
        assert (single[name] - expected).abs().max() <= 1e-4 * expected.abs().max().clamp(min=1), name


@pytest.mark.parametrize("op", ["wkv6", "wkv7"])
def test_deferred_decay_is_bitwise_causal_and_does_not_overflow(op):
    inputs = make_inputs(op, length=60, key_size=64)
    y, _ = OPS[op](**inputs)
    for index in range(30, 36):
        later = inputs["log_w"].index_fill(1, torch.tensor(index), -50.0)
        assert torch.equal(OPS[op](**inputs | {"log_w": later})[0][:, :index], y[:, :index])
    for scale in (2.0**-60, 2.0**60):
        scaled, _ = OPS[op](**inputs | {"v": inputs["v"] * scale, "state": inputs["state"] * scale})
        torch.testing.assert_close(scaled / scale, y)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a free list")
def test_output_block_is_reused_only_after_last_view_is_freed():
    like, shape = torch.empty(0), (1100, 1001)
    first = memory.allocate_output(like, shape).fill_(1)
    address, view = first.data_ptr(), first.detach()[5]
    del first
    second = memory.allocate_output(like, shape).fill_(2)
    assert second.data_ptr() != address
    assert view.eq(1).all()
    del view
    assert memory.allocate_output(like, shape).data_ptr() == address
    for extra in range(4):
        memory.allocate_output(like, (50 << 20 | extra,))
    assert sum(map(len, memory.free_list)) <= 512 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a free list")
def test_outputs_of_varying_size_share_blocks():
    memory.free_list.clear()
    for size in torch.randint(1 << 20, 4 << 20, (50,)).tolist():
        outputs = [memory.allocate_output(torch.empty(0), (size,)) for _ in range(3)]
        assert len({x.data_ptr() for x in outputs}) == 3 and outputs[0].untyped_storage().nbytes() == 4 * size
        del outputs
        assert len(memory.free_list) == 3


@each_op
@pytest.mark.parametrize("backend", ["numba", "torch", "reference"])
def test_positive_log_decay_is_rejected(op, backend):
    inputs = make_inputs(op)
    inputs["log_w"].view(-1)[-2:] = torch.tensor([torch.nan, 0.25])
    with pytest.raises(UsageError, match=r"log_w must be at most 0, got values up to 0\.25"):
        OPS[op](**inputs | {"log_w": torch.nn.Parameter(inputs["log_w"])}, backend=backend)


def test_positive_log_decay_is_accepted_on_masked_tokens():
    inputs, mask = make_inputs("wkv7"), torch.rand(2, 19) < 0.5
    expected = wkv7(**inputs, mask=mask)
    inputs["log_w"][~mask] = 1.0
    torch.testing.assert_close(wkv7(**inputs, mask=mask), expected)


def test_new_shapes_do_not_recompile():
    wkv6(**make_inputs("wkv6"))
    compiled = len(launch._compile_kernel(forward_kernel.forward).signatures)
    for length in range(1, 51):
        wkv6(**make_inputs("eagle" if length % 2 else "wkv6", length % 4 + 1, length, with_state=length % 3 == 0))
    assert len(launch._compile_kernel(forward_kernel.forward).signatures) == compiled


def test_denormals_are_flushed_inside_the_kernel_only():
    inputs = make_inputs("wkv6", length=1)
    inputs |= {"k": 0 * inputs["k"], "state": torch.full_like(inputs["state"], 1e-40)}
    assert not wkv6(**inputs)[1].any()
    assert (torch.tensor(1e-40) * 0.5).item() > 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_new_process_hits_disk_cache_and_forked_worker_can_use_threads():
    program = """
import numba, torch
from tokenmixers.ops import wkv6
from tokenmixers.ops.cpu import launch
from tokenmixers.ops.matrix_scan.cpu import forward_kernel
x = torch.randn(2, 64, 4, 64)
def run_scan(): return wkv6(x, x, x, -x.abs(), x[0, 0])[0]
@numba.njit(parallel=True)
def sum_range(count):
    total = 0
    for index in numba.prange(count):
        total += index
    return total
def collate_batch(_):
    torch.set_num_threads(2)
    return run_scan(), sum_range(100)
torch.set_num_threads(3)
expected = run_scan()
options = {"collate_fn": collate_batch, "multiprocessing_context": "fork", "timeout": 60}
loader = torch.utils.data.DataLoader([0], num_workers=1, **options)
y, total = next(iter(loader))
print(torch.get_num_threads(), torch.equal(y, expected), torch.equal(run_scan(), expected), total)
print(launch._compile_kernel(forward_kernel.forward).stats.cache_misses.total())
"""
    x = torch.zeros(2, 64, 4, 64)
    wkv6(x, x, x, x, x[0, 0])  # The new process must find this compilation in the disk cache.
    assert run_python(program, NUMBA_NUM_THREADS="2") == ["3", "True", "True", "4950", "0"]


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86")
@pytest.mark.parametrize(
    "features", ["+avx,+avx2,+fma", pytest.param("", marks=pytest.mark.slow)], ids=["avx2", "sse2"]
)
def test_narrower_instruction_sets_match_reference(features):
    if features and simd.REGISTER_BYTES == 32:
        pytest.skip("every other test already runs the AVX2 kernels on this processor")
    program = f"""
import sys
sys.path.insert(0, {os.path.dirname(__file__)!r})
from wkv_cases import assert_matches_float64, make_inputs
from tokenmixers.ops.cpu import simd
for op in ("wkv4", "wkv7"):
    assert_matches_float64(op, make_inputs(op, key_size=37), "numba")
print(simd.REGISTER_BYTES)
"""
    assert run_python(program, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features) == ["32" if features else "16"]


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (wkv4, {"k": torch.zeros(2, 19)}, r"k must be .*\(B, T, C\)"),
        (wkv4, {"u": torch.zeros(31)}, r"u must be .*\(32,\)"),
        (wkv4, {"mask": torch.ones(2, 19)}, "bool"),
        (wkv6, {"v": torch.zeros(2, 18, 2, 16)}, "v must be"),
        (wkv6, {"log_w": torch.zeros(16, 2)}, r"log_w must be .*\(H, K\)"),
        (wkv6, {"state": torch.zeros(1, 2, 16, 16)}, "state must be"),
        (wkv6, {"k": torch.zeros(2, 19, 2, 16, device="meta")}, "k is on meta"),
        (wkv7, {"a": None}, "a must be"),
        (wkv7, {"bidirectional": True}, "state must be None when bidirectional=True"),
        (wkv7, {"backend": "tritan"}, "Did you mean 'triton'"),
    ],
)
def test_invalid_argument_is_rejected(op, change, message):
    with pytest.raises(UsageError, match=message):
        op(**make_inputs(op.__name__) | change)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["wkv4", "eagle"])
def test_indexes_do_not_overflow_int32(op):
    """Takes 18 GB: one tensor serves as every input."""
    x = torch.zeros(33, 2**16, 16, 64)
    x[-1, -50:].normal_()
    parameters = {
        name: value for name, value in make_inputs(op, heads=16, key_size=64).items() if name in ("log_w", "u")
    }

    def scan_last_tokens(x):
        y, _ = wkv4(x.flatten(2), x.flatten(2), **parameters) if op == "wkv4" else wkv6(x, x, x, **parameters)
        return y[-1, -50:].clone()

    assert x.numel() > 2**31
    assert torch.equal(scan_last_tokens(x), scan_last_tokens(x[-1:]))

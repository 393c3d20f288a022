"""Compares each configuration of a scan's Triton kernel with the portable form, once for each process and device.

Triton 3.6 has silently miscompiled a correct kernel, with a 60% error. So before a configuration's first use, the same
binaries run on a probe: a small random input. If they fail to compile, exceed the GPU's resources or give wrong
values, the op falls back to its portable form for that configuration.
"""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.ops.spec import OpSpec
from tokenmixers.ops.tensors import Arguments, Gradients, cast_floating, compute_gradients, is_floating
from tokenmixers.ops.triton_support import FallbackWarning
from tokenmixers.ops.validation import describe_value

MAX_PROBE_LENGTH = 527
"""Eight chunks of every kernel, so that a pipeline of four stages reuses each of its buffers."""
TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 3e-4}
"""The largest error, as a fraction of a tensor's largest value. With TF32 enabled, float32 has that of float16."""


class ProbeSampler:
    """Random CPU tensors for an op's `create_probe`. They are seeded, and do not use the global RNG."""

    def __init__(self, length: int) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.length = self.limit_size(length, MAX_PROBE_LENGTH)
        """The probe's T."""

    @staticmethod
    def limit_size(size: int, limit: int) -> int:
        """At most `limit`, and equal to `size` modulo 16, since Triton specializes binaries on multiples of 16."""
        return min(size, limit - (limit - size) % 16)

    def sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def sample_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32)

    def sample_mask(self, batch: int) -> Tensor:
        """(batch, T), with about a fifth of the tokens masked, but never the first."""
        return (self.sample_uniform(batch, self.length) > 0.2).index_fill(1, torch.tensor(0), True)

    def sample_seq_idx(self, batch: int) -> Tensor:
        """(batch, T). Sequences average 8 tokens in each row's first and last quarter, and one spans the middle."""
        is_start = self.sample_uniform(batch, self.length) < 1 / 8
        is_start[:, self.length // 4 : 3 * self.length // 4] = False
        is_start[:, 3 * self.length // 4] = True
        return is_start.cumsum(1)


def is_verifiable(x: Tensor) -> bool:
    """Whether a kernel on x is compiled code. The interpreter has no compiler to check, and is slow."""
    import triton

    return x.is_cuda and not triton.knobs.runtime.interpret


def is_capturing(x: Tensor) -> bool:
    """Whether a CUDA graph is being captured, which a probe's synchronization would abort."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


class Verifier:
    """Runs the probes of one kernel, given the kernel's two passes, and caches their results."""

    def __init__(self, spec: OpSpec, run_forward: Callable, run_backward: Callable) -> None:
        self.spec, self.run_forward, self.run_backward = spec, run_forward, run_backward
        self.results: dict[Hashable, bool] = {}

    def verify_config(self, arguments: Arguments, config: Hashable, save: bool, d_outputs: Gradients = ()) -> bool:
        """Whether the kernel may run on `arguments`: its backward pass if `d_outputs` is given, or else its forward."""
        first = arguments[0]
        shape, types = first.shape, [x.dtype if isinstance(x, Tensor) else x for x in (*arguments, *d_outputs)]
        # A short probe does not reach the code for later chunks, so each doubling of its length is verified again.
        key = (first.device, config, save, min(shape[1], MAX_PROBE_LENGTH).bit_length(), shape[-1], *types)
        if (result := self.results.get(key)) is not None:
            return result
        failure = None
        if is_verifiable(first):
            if is_capturing(first):
                self._warn_fallback("cannot be verified during the capture of a CUDA graph (run a warm-up step first)")
                return False
            # A new thread has the default grad mode, autocast state, dispatch modes, hooks and CUDA stream.
            with ThreadPoolExecutor(1) as executor:
                failure = executor.submit(self._find_failure, arguments, config, save, d_outputs).result()
            if failure:
                self._warn_fallback(f"{failure}, for {describe_value(first)} on {first.device} with {config}")
        self.results[key] = failure is None
        return failure is None

    def _warn_fallback(self, failure: str) -> None:
        import triton

        message = f"{self.spec.name} uses its portable form, which is slower. Its Triton {triton.__version__} kernel"
        warnings.warn(f"{message} {failure}.", FallbackWarning, stacklevel=1)

    def _find_failure(self, arguments: Arguments, config: Hashable, save: bool, d_outputs: Gradients) -> str | None:
        assert self.spec.create_probe is not None
        first = arguments[0]
        sampler = ProbeSampler(first.shape[1])
        samples = zip(self.spec.create_probe(sampler, *arguments), arguments, strict=False)
        probe = [sample.to(x.dtype) if isinstance(x, Tensor) else x for sample, x in samples]
        probe += arguments[len(probe) :]
        shapes = zip(self.spec.output_shapes(*probe), d_outputs, strict=False)
        d_probe = [None if dy is None else sampler.sample_normal(*shape).to(dy.dtype) for shape, dy in shapes]
        try:
            with _use_device(first.device):
                actual = self._run_kernel(probe, d_probe, arguments, config, save)
        except (UsageError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Triton's compiler, ptxas and the driver raise different types.
            return f"failed to compile or launch ({type(error).__name__}: {str(error).strip()[-500:]})"
        tolerance = max(TOLERANCES.get(x.dtype, 0.0) for x in probe if isinstance(x, Tensor))
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            tolerance = max(tolerance, TOLERANCES[torch.float16])
        for name, expected in self._run_portable(probe, d_probe).items():
            error_size = ((actual[name].double() - expected).abs().max() / expected.abs().max().clamp(min=1)).item()
            if not error_size <= tolerance:
                return f"gave a relative error of {error_size:.2g} in {name} on a probe"
        return None

    def _run_kernel(
        self, probe: Arguments, d_probe: Gradients, arguments: Arguments, config: Hashable, save: bool
    ) -> dict[str, Tensor]:
        probe = [_copy_like(x, like) if isinstance(x, Tensor) else x for x, like in zip(probe, arguments, strict=True)]
        outputs, saved = self.run_forward(probe, save, config)
        d_probe = [None if dy is None else dy.to(probe[0].device) for dy in d_probe]
        gradients = self.run_backward(probe, saved, d_probe, config) if d_probe else ()
        sums = [None if dx is None else dx.sum_to_size(x.shape) for dx, x in zip(gradients, probe, strict=False)]
        return {name: x.cpu() for name, x in self._name_results(outputs, sums).items()}

    def _run_portable(self, probe: Arguments, d_probe: Gradients) -> dict[str, Tensor]:
        """Runs on the CPU in float64, so that it is independent of GPU libraries and precision settings."""
        leaves = [x.requires_grad_(bool(d_probe)) if is_floating(x) else x for x in cast_floating(probe, torch.float64)]
        outputs = self.spec.run_in_pytorch("torch", leaves)
        d_outputs = cast_floating(d_probe, torch.float64)
        gradients = compute_gradients(outputs, leaves, d_outputs, create_graph=False) if d_probe else ()
        return self._name_results(outputs, gradients)

    def _name_results(self, outputs: Sequence[Tensor], gradients: Gradients) -> dict[str, Tensor]:
        named = {f"output {index}": y for index, y in enumerate(outputs)}
        pairs = zip(self.spec.parameter_names, gradients, strict=False)
        return named | {f"the gradient of {name}": dx for name, dx in pairs if dx is not None}


def _copy_like(x: Tensor, like: Tensor) -> Tensor:
    """x on the device of `like`, and with its strides if it is a strided view, since binaries depend on strides."""
    fits = all(size <= limit for size, limit in zip(x.shape, like.shape, strict=True))
    if like.is_contiguous() or not fits or 0 in like.stride():
        return x.contiguous().to(like.device)
    return torch.empty_strided(x.shape, like.stride(), dtype=x.dtype, device=like.device).copy_(x)


@contextlib.contextmanager
def _use_device(device: torch.device) -> Iterator[None]:
    """Make `device` current, and allow the probe's synchronizations under `torch.cuda.set_sync_debug_mode`."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            if mode := torch.cuda.get_sync_debug_mode():
                torch.cuda.set_sync_debug_mode(0)
                stack.callback(torch.cuda.set_sync_debug_mode, mode)
        yield

import dataclasses
import gc
import importlib.util
import logging
import os

# Two test processes share two cores, so a thread that spins while it waits would take the other process's time.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")  # Otherwise transformers looks up optional kernels on the Hub.

import pytest
import torch

from tokenmixers.mixers import registry


def speed_up_interpreter():
    """Triton's interpreter patches triton.language again at each nested call, which takes most of a test's time."""
    from triton.runtime import interpreter

    patch_language, run_kernel, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_language_once(function):
        is_builtin = function.__module__.startswith("triton.")  # Triton's own functions use other modules.
        if is_builtin in patched:
            return None
        patched.add(is_builtin)
        return patch_language(function)

    def run_unpatched_kernel(*args, **kwargs):
        patched.clear()
        return run_kernel(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_language_once, run_unpatched_kernel
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # Its checks need debug mode.


if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    speed_up_interpreter()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For subprocesses.
# pytest adds its handler to loggers that do not propagate. For this one, that makes the compiler serialize every graph.
logging.getLogger("torch.__trace").propagate = True
# Compilers allocate many small objects, and by default the collector would repeatedly traverse all imported modules.
gc.set_threshold(100_000, 20, 20)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_generator():
    torch.manual_seed(0)


@pytest.fixture
def isolated_registry(monkeypatch):
    """Removes the mixers that a test registers."""
    monkeypatch.setattr(registry, "MIXER_CLASSES", dict(registry.MIXER_CLASSES))


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)

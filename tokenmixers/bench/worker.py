"""A subprocess that isolates hangs, crashes and device faults."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")
_STARTUP_TIMEOUT, _HEALTH_CHECK_TIMEOUT = 300, 10


class WorkerLostError(RuntimeError):
    """The subprocess timed out, crashed or failed its health check. The next call starts a new one."""


class Worker:
    def __init__(self, initialize: Callable[[], object], check_health: Callable[[], object]) -> None:
        """Each new subprocess calls `initialize`. After an exception, it is replaced if `check_health` raises too."""
        self._initialize, self._check_health = initialize, check_health
        self._pool: ProcessPoolExecutor | None = None

    def call_function(self, function: Callable[..., Result], *args: object, timeout: float) -> Result:
        """Return `function(*args)` from the subprocess, or raise its exception or `WorkerLostError`."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._process_id = self._pool.submit(os.getpid).result()
            self._pool.submit(self._initialize).result(_STARTUP_TIMEOUT)
        try:
            return self._pool.submit(function, *args).result(timeout)
        except (TimeoutError, BrokenProcessPool) as error:
            self.close()
            raise WorkerLostError(str(error) or f"no result within {timeout:g} s") from error
        except Exception as error:
            try:
                self._pool.submit(self._check_health).result(_HEALTH_CHECK_TIMEOUT)
            except Exception:
                self.close()
                raise WorkerLostError(str(error)) from error
            raise

    def close(self) -> None:
        if self._pool is not None:
            with suppress(ProcessLookupError):
                os.kill(self._process_id, signal.SIGTERM)
            self._pool.shutdown(wait=False)
            self._pool = None

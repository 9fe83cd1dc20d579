"""Another process, for work that may hang or fault.

A kernel that faults ruins the GPU for its whole process, and one that hangs cannot be stopped from inside.
"""

import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

from convgen.errors import Error, KernelFault

Result = TypeVar("Result")

# Not multiprocessing: its children import the user's script again, which may compile at its top level.
_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from convgen.measure.worker import serve; serve()"


class Worker:
    """Starts when it is first called, and again after any failure, since a fault may lie behind it."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._variables = variables or {}
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def call(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        """What a module's top-level function returns or raises there. A hang or a crash is a KernelFault."""
        request = pickle.dumps((function, arguments))
        with ThreadPoolExecutor(1) as waiter:
            try:
                result, error = waiter.submit(self._exchange, self._started(), request).result(seconds)
            except TimeoutError:
                self.stop()
                raise KernelFault(f"it did not end within {seconds:.0f} s") from None
            except (EOFError, OSError, pickle.UnpicklingError):
                raise KernelFault(f"its process died with status {self.stop()}") from None
            except BaseException:
                self.stop()
                raise
        if error:
            self.stop()
            raise error
        return result  # type: ignore[no-any-return]

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        with suppress(OSError), process:  # closes the pipes, and waits
            pass
        return process.returncode

    def _started(self) -> "subprocess.Popen[bytes]":
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **self._variables},
            )
        return self._process

    @staticmethod
    def _exchange(process: Any, request: bytes) -> Any:
        process.stdin.write(request)
        process.stdin.flush()
        return pickle.load(process.stdout)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends this process
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    while requests.peek(1):
        try:
            function, arguments = pickle.load(requests)
            answer = pickle.dumps((function(*arguments), None))
        except Error as error:
            answer = pickle.dumps((None, error))
        except Exception:
            answer = pickle.dumps((None, RuntimeError(traceback.format_exc())))
        answers.write(answer)
        answers.flush()

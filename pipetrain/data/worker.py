"""A forked process that answers requests in order and ends with its parent.

It exists so that a dataset can use the global random generators while the rank uses them for dropout.
torch's DataLoader does not fit: its busy worker outlives a killed rank, and a worker's death is raised from a signal
handler, in the middle of whatever the rank is doing.
"""

import contextlib
import gc
import io
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import torch

from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.tracebacks import LoadingError


class Worker:
    def __init__(self, answer: Callable[[Any], Any]) -> None:
        requests, self._requests = Pipe(duplex=False)
        self._replies, replies = Pipe(duplex=False)
        _flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
            self.pid = os.fork()
        if self.pid == 0:
            self._requests.close()
            self._replies.close()
            _serve(answer, requests, replies)
        requests.close()
        replies.close()
        self._owner = os.getpid()
        self._waiting: deque[Future[Any]] = deque()
        self._lock = threading.Lock()
        self._ended: RunError | None = None
        threading.Thread(target=self._receive, name="pipetrain-loader", daemon=True).start()

    def submit(self, request: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._ended is not None:
                future.set_exception(self._ended)
                return future
            self._waiting.append(future)
        with contextlib.suppress(BrokenPipeError):  # _receive reports how it ended
            self._requests.send(request)
        return future

    def close(self) -> None:
        if os.getpid() == self._owner and self._ended is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._requests.close()

    def _receive(self) -> None:
        while True:
            try:
                message = self._replies.recv_bytes()
            except (EOFError, OSError):
                break
            future = self._waiting.popleft()
            try:
                reply = pickle.loads(message)
            except Exception as error:
                reply = _cannot_cross(error)
            if isinstance(reply, Exception):
                future.set_exception(reply)
            else:
                future.set_result(reply)
        self._replies.close()
        ended = LoadingError(
            f"The process that loads the data {self._reap()}. If the dataset cannot be used after a fork, "
            "set data.prefetch=false."
        )
        with self._lock:
            self._ended = ended
        for future in self._waiting:
            future.set_exception(ended)

    def _reap(self) -> str:
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:
            return "ended"
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


def _serve(answer: Callable[[Any], Any], requests: Connection, replies: Connection) -> NoReturn:
    try:
        gc.freeze()  # the parent's garbage may have finalizers that wait for its threads, which are not here
        # Ctrl-C reaches the whole process group, and the rank still needs data to finish its step.
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        # The parent's thread pools did not survive the fork.
        torch.set_num_threads(1)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
        while True:
            try:
                reply = answer(inbox.get())
            except (RefusedError, RunError) as error:
                reply = error
            _flush()
            replies.send_bytes(_dumps(reply))
    except BrokenPipeError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _listen(requests: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    """The pipe closes however the parent ends, and this thread sees that even while the dataset hangs."""
    try:
        while True:
            inbox.put(requests.recv())
    finally:
        os._exit(0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own pickling is slow, and sends the whole storage behind a view."""
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.numel():
            return NotImplemented
        dense = torch.empty(value.numel(), dtype=value.dtype)
        dense.view(value.shape).copy_(value.detach())
        return _tensor, (pickle.PickleBuffer(dense.view(torch.uint8).numpy().data), value.dtype, tuple(value.shape))


def _tensor(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    # The copy has torch's alignment, on which a kernel's rounding may depend.
    return torch.frombuffer(content, dtype=dtype).view(shape).clone()


def _dumps(reply: Any) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream, protocol=5).dump(reply)
    except Exception as error:
        return pickle.dumps(_cannot_cross(error))
    return stream.getvalue()


def _cannot_cross(error: Exception) -> RefusedError:
    return RefusedError(
        f"A batch cannot be passed from the process that loads it: {error}. Keep to values that can be pickled, "
        "or set data.prefetch=false."
    )

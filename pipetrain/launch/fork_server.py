"""A fork server: a process that imports torch once and forks an agent for every launch.

multiprocessing's own fork server would run the user's main module again, keep its first job's environment and
output streams, and fail under joblib.
"""

import atexit
import contextlib
import dataclasses
import gc
import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from pipetrain.launch.messages import LaunchRequest
from pipetrain.launch.processes import STOP_SIGNALS
from pipetrain.utils.redaction import concealing

IDLE_SERVERS = 2

# Libraries read these when imported, so a server is reused only while they stay the same.
READ_AT_IMPORT = re.compile("HF_|TRANSFORMERS_|(PY)?TORCH|CUDA_|G?OMP_|MKL_|ONEDNN_|LD_|HOME$|CXX$")
SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"
UNLESS_SET = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # CUDA, once initialised, does not survive a fork
    "GOMP_SPINCOUNT": "10000",  # at OpenMP's 300,000, threads on busy cores crawl
}

_idle: list["Server"] = []
_lock = threading.Lock()


class Server:
    """The launcher's handle on a server process."""

    def __init__(self) -> None:
        self.key = _key()
        self.imported: list[str] = []
        self._socket, theirs = socket.socketpair()
        path = [os.path.abspath(entry) for entry in sys.path]
        code = f"import sys; sys.path[:] = {path!r}; from {__name__} import serve; serve({theirs.fileno()})"
        # The server and its agents inherit the mask: a Ctrl-C or a scheduler's SIGTERM is the launcher's to handle.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with theirs:
                command, environment = [sys.executable, "-c", code], UNLESS_SET | dict(os.environ)
                # Python notes once whether stdout can seek, and a later launch may put a pipe in a file's place.
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
                self.process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], **streams)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def submit(self, request: LaunchRequest, streams: Sequence[int]) -> Connection:
        """Have an agent forked for `request`, with `streams` as its stdout and stderr. Returns the line to it."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"."], [theirs.fileno(), *streams])
        channel = Connection(ours.detach())
        channel.send(dataclasses.replace(request, preload=[*request.preload, *self.imported]))
        return channel

    def stop(self) -> None:
        self._socket.close()
        with self.process:  # which closes its pipe, and waits
            self.process.kill()


@contextlib.contextmanager
def borrow() -> Iterator[Server]:
    """An idle server that suits the present environment, or a new one.

    The last one used comes first: it has imported what the last launch needed, and its ranks start at the same size.
    """
    with _lock:
        found = next((idle for idle in reversed(_idle) if idle.key == _key() and idle.process.poll() is None), None)
        if found:
            _idle.remove(found)
    server = found or Server()
    try:
        yield server
    except BaseException:
        server.stop()
        raise
    with _lock:
        _idle.append(server)
        if len(_idle) > IDLE_SERVERS:
            _idle.pop(0).stop()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


os.register_at_fork(after_in_child=_idle.clear)


def _key() -> object:
    environment = UNLESS_SET | dict(os.environ)
    return {name: value for name, value in environment.items() if READ_AT_IMPORT.match(name) and name != SET_BY_TORCH}


# ---- in the server process


def serve(descriptor: int) -> None:
    # A timer notices the launcher's death during a long import. A thread would make forking unsafe.
    launcher = os.getppid()
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == launcher or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    with _importing():  # while the launcher is still composing the config
        importlib.import_module("pipetrain.utils.torch_private").count_gpus_without_cuda()
        run_agent = importlib.import_module("pipetrain.launch.agent").run
    with socket.socket(fileno=descriptor) as requests:
        while descriptors := socket.recv_fds(requests, 1, 3)[1]:
            line, *streams = descriptors
            for target, stream in enumerate(streams, 1):
                os.dup2(stream, target)
                os.close(stream)
            with Connection(line) as channel:
                request = channel.recv()
                _adopt(request)
                _preload(request.preload)
                agent = os.fork()
                if not agent:
                    requests.close()
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    with concealing(request.hidden):  # the ranks are forked inside
                        run_agent(request, channel)
            os.waitpid(agent, 0)
    os._exit(0)  # an orderly exit with torch loaded takes a second


def _adopt(request: LaunchRequest) -> None:
    os.environ.clear()
    os.environ.update(UNLESS_SET | request.environment)
    os.chdir(request.directory)
    sys.path[:] = request.path
    tempfile.tempdir = None
    importlib.invalidate_caches()


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    gc.disable()  # imports make little garbage, and searching for it takes a fifth of their time
    yield
    gc.freeze()
    gc.enable()


@_importing()
def _preload(modules: Sequence[str]) -> None:
    importlib.import_module("torch").set_num_threads(1)  # an OpenMP pool does not survive a fork
    for module in modules:
        with contextlib.suppress(Exception):  # a rank that needs it will fail in the same way, and report it
            if module.startswith("bitsandbytes") and "bitsandbytes" not in sys.modules:  # with no hub kernel
                importlib.import_module("pipetrain.ir.nf4").import_bitsandbytes()
            importlib.import_module(module)
    sys.stdout.flush()

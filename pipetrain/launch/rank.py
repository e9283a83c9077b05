"""A rank's life: tune the process, join the others, run the task, and tell the watchdog how it went."""

import contextlib
import faulthandler
import functools
import gc
import io
import multiprocessing
import os
import pickle
import pkgutil
import re
import resource
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from operator import attrgetter, itemgetter

import cloudpickle
import torch
import torch.distributed as dist

from pipetrain.distributed import tuning
from pipetrain.distributed.devices import resolve_backend, resolve_device, resolve_mesh
from pipetrain.distributed.heartbeat import Heartbeat
from pipetrain.distributed.world import BACKEND_TIMEOUT, World, new_group
from pipetrain.launch import processes
from pipetrain.launch.messages import Failure, LaunchRequest, LaunchResult
from pipetrain.launch.processes import STOP_SIGNALS
from pipetrain.launch.rendezvous import Membership
from pipetrain.report.phase_view import PhaseView
from pipetrain.utils import phases, run_log
from pipetrain.utils.errors import Interrupted, RefusedError, RunError, disk_problem
from pipetrain.utils.formatting import size
from pipetrain.utils.frames import with_room
from pipetrain.utils.streams import outlive_reader
from pipetrain.utils.tracebacks import LoadingError, format_traceback

STACK_SIGNAL = signal.SIGUSR1
_MEMORY_ADVICE = "Try a smaller train.microbatch_size, pipeline.recompute=full or a larger mesh.pp."
# Importing these starts no threads and patches nothing.
PRELOADABLE = ("torch.", "transformers.", "peft", "bitsandbytes", "sympy.", "matplotlib")
WAITS_IN = ("torch.distributed", "torch.cuda", "pipetrain.distributed", "pipetrain.runtime", "pipetrain.optim")
PEER_GONE = re.compile(
    r"Connection (reset|closed) by peer|Broken pipe|connectFullMesh failed|gloo/transport.*(Read|Write|writev|Socket)"
    r"|ncclRemoteError|NCCL communicator was aborted"
)


class Attempt:
    """One start of a launcher's ranks, and what they share with its watchdog. `index` counts these ranks from 0."""

    def __init__(self, request: LaunchRequest, membership: Membership, number: int, stderr: int) -> None:
        self.request, self.membership, self.number = request, membership, number
        self.ranks = membership.assignment.ranks
        self.heartbeat = Heartbeat(len(self.ranks))
        self.phase_view = PhaseView(stderr)
        self.watchdog_ends, self.rank_ends = zip(*(multiprocessing.Pipe() for _ in self.ranks))
        self.stacks = [tempfile.TemporaryFile() for _ in self.ranks]  # noqa: SIM115

    def connect(self, purpose: str) -> dist.Store:
        """Each attempt has its own keys, or ranks would dial their dead predecessors."""
        return self.membership.connect(f"attempt{self.number}/{purpose}")

    def memory_advice(self, index: int, used: int, of_what: str = "memory") -> str:
        if not (planned := self.heartbeat.planned_bytes[index]):
            return _MEMORY_ADVICE
        return (
            f"The plan predicted {size(planned)} of tensors, and the rank had reached {size(used)} of {of_what}. "
            f"Set hardware.memory_gib below the plan's figure, with pipeline.recompute=auto. {_MEMORY_ADVICE}"
        )

    def blame(self, index: int, what: str) -> str:
        return f"Rank {self.ranks[index]} ({self.heartbeat.activities()[index]}) {what}"


def main(attempt: Attempt, index: int) -> None:
    processes.die_with_parent()
    for connection in attempt.watchdog_ends:
        connection.close()
    faulthandler.enable(attempt.stacks[index], all_threads=False)
    faulthandler.register(STACK_SIGNAL, attempt.stacks[index], all_threads=False)
    _take_signals(attempt.heartbeat)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # What a killed rank printed must not be lost, and an accent must not end a run on an ASCII terminal.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    outlive_reader(sys.__stdout__)
    outlive_reader(sys.__stderr__)
    try:
        # Until all are forked. The store's server, a thread of the agent, looks up each caller's name, and a rank that
        # is forked meanwhile inherits the resolver's lock and hangs.
        attempt.rank_ends[index].recv()
        result = _run(attempt, index)
    except BaseException as error:
        result = LaunchResult(_explain(error, attempt, index))
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    # The watchdog ends this rank. Leaving now would break the others' connections, and their errors hide the cause.
    with contextlib.suppress(OSError, EOFError):
        attempt.rank_ends[index].send(result)
        attempt.rank_ends[index].recv()
    os._exit(1)


def _take_signals(heartbeat: Heartbeat) -> None:
    """A terminal or a scheduler signals the ranks themselves. A process that a rank forks must stay killable."""
    rank_process = os.getpid()

    def take(number: int, _frame: object) -> None:
        if os.getpid() == rank_process:
            heartbeat.signal = heartbeat.signal or number
        elif number == signal.SIGTERM:
            os._exit(128 + number)

    for number in STOP_SIGNALS:
        signal.signal(number, take)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _report_waiting(heartbeat: Heartbeat, index: int, thread: int) -> None:
    """NCCL and CUDA spin while they wait, so the watchdog must be told that this use of the CPU is no work."""
    while not heartbeat.heeded:
        heartbeat.waiting[index] = running_module(thread).startswith(WAITS_IN)
        time.sleep(0.5)


def running_module(thread: int) -> str:
    """One call does it all, so the thread cannot go on meanwhile.

    A frame that was held past its return would keep its tensors alive, and torch then traces other ops for those.
    """
    names = map(attrgetter("f_globals"), map(itemgetter(thread), iter(sys._current_frames, None)))
    collects = gc.isenabled()
    gc.disable()  # before Python 3.11.9, a collection inside `_current_frames` can deadlock the interpreter
    try:
        return next(names).get("__name__", "")
    finally:
        if collects:
            gc.enable()


def _run(attempt: Attempt, index: int) -> LaunchResult:
    request, preloaded = attempt.request, set(sys.modules)
    world = _join(attempt, index)  # first, so that no rank fails while another node is still forking its own
    sys.path[:0] = request.config.import_paths
    task = pkgutil.resolve_name(request.task) if isinstance(request.task, str) else pickle.loads(request.task)
    threading.Thread(target=_report_waiting, args=(attempt.heartbeat, index, threading.get_ident())).start()
    with _reporting(attempt, index, world):
        result = with_room(task, request.config, world)
    world.activity = "finished"
    # With a GPU, some imports initialise CUDA, which must not happen before a fork.
    imported = [name for name in list(sys.modules) if name not in preloaded and name.startswith(PRELOADABLE)]
    value = b"" if index else cloudpickle.dumps(result)
    return LaunchResult(None, value, [] if torch.cuda.device_count() else imported)


@contextlib.contextmanager
def _reporting(attempt: Attempt, index: int, world: World) -> Iterator[None]:
    """Every rank adds what it prints to the run's log, and rank 0 shows the phases that last."""
    heartbeat, view = attempt.heartbeat, attempt.phase_view

    def phase() -> str:
        activity = world.activity  # a job is shown by its step
        return heartbeat.phase() or (activity if isinstance(activity, str) else "")

    phases.listeners.append(functools.partial(heartbeat.post_phase, index))
    with contextlib.ExitStack() as stack:
        if attempt.request.keeps_log and (log := run_log.find(world.run_dir)).exists():
            stack.enter_context(run_log.RunLog(log).copying(all_threads=True))
        stack.enter_context(view.making_room() if world.rank else view.showing(phase))
        yield


def _join(attempt: Attempt, index: int) -> World:
    config, membership, assignment = attempt.request.config, attempt.membership, attempt.membership.assignment
    device, backend, rank = torch.device(resolve_device(config)), resolve_backend(config), attempt.ranks[index]
    local_rank, local_size = assignment.first_local_rank + index, assignment.local_size
    # Under torchrun or deepspeed, elastic has taken each rank for a node.
    os.environ.update(membership.interfaces, LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(local_size))
    tuning.reuse_memory()
    threads = tuning.share_cores(membership.first_sharer + index, membership.sharers, pin=device.type == "cpu")
    torch.set_num_threads(threads)
    if device.type == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    store, count = attempt.connect("ranks"), assignment.world_size
    with tuning.background_threads():
        dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=BACKEND_TIMEOUT)
    control, mesh = new_group(range(count), "gloo"), resolve_mesh(config)
    restarts, heartbeat = attempt.number + membership.outside_restarts, attempt.heartbeat
    return World(rank, mesh, device, backend, membership.run_dir, local_size, restarts, control, heartbeat, index)


def _peer_gone(error: BaseException) -> bool:
    if isinstance(error, dist.DistNetworkError) or (isinstance(error, RuntimeError) and PEER_GONE.search(str(error))):
        return True
    return error.__cause__ is not None and _peer_gone(error.__cause__)


def _explain(error: BaseException, attempt: Attempt, index: int) -> Failure:
    if _peer_gone(error):
        return Failure("lost_peer", attempt.blame(index, f"lost contact with another rank: {error}"))
    if isinstance(error, LoadingError):  # samples are loaded ahead, so the rank's present job says nothing
        rank, config = attempt.ranks[index], attempt.request.config
        stage = "" if config.mesh.search else f"stage {resolve_mesh(config).coordinate(rank)['pp']}, "
        return Failure("crashed", f"Rank {rank} ({stage}waiting for data): {error}")
    if isinstance(error, RefusedError | RunError | Interrupted):
        return Failure.of(error)
    if problem := disk_problem(error):
        return Failure("error", attempt.blame(index, f"stopped. {problem}"))
    first_line = str(error).strip().partition("\n")[0]
    headline = f"raised {type(error).__name__}" + (f": {first_line}" if first_line else "")
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in first_line:
        if isinstance(error, torch.OutOfMemoryError) and torch.cuda.is_initialized():
            reserved = f"tensors, in {size(torch.cuda.max_memory_reserved())} reserved on its GPU"
            advice = attempt.memory_advice(index, torch.cuda.max_memory_allocated(), reserved)
        else:
            advice = attempt.memory_advice(index, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
        headline = f"ran out of memory. {advice}"
    return Failure("crashed", attempt.blame(index, f"{headline}\n\n{format_traceback(error)}"))

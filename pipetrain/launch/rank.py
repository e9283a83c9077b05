"""A rank's life: tune the process, join the others, run the task, and tell the agent how it went."""

import faulthandler
import io
import os
import pickle
import pkgutil
import re
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO

import cloudpickle
import torch
import torch.distributed as dist

from pipetrain.distributed import tuning
from pipetrain.distributed.devices import RankAssignment, resolve_backend, resolve_device
from pipetrain.distributed.heartbeat import Heartbeat
from pipetrain.distributed.world import BACKEND_TIMEOUT, World, new_group
from pipetrain.ir.mesh import Mesh
from pipetrain.launch import processes
from pipetrain.launch.fork_server import STOP_SIGNALS
from pipetrain.launch.meeting import Meeting
from pipetrain.launch.messages import Failure, LaunchRequest, LaunchResult
from pipetrain.utils.errors import Interrupted, RefusedError, RunError, disk_problem
from pipetrain.utils.tracebacks import LoadingError, format_traceback

STACK_SIGNAL = signal.SIGUSR1
MEMORY_ADVICE = "Try a smaller train.microbatch_size, pipeline.recompute=full or a larger mesh.pp."
PRELOADABLE = ("torch.", "transformers.", "peft", "sympy.")  # importing them starts no threads and patches nothing
PEER_GONE = re.compile(
    r"Connection (reset|closed) by peer|Broken pipe|connectFullMesh failed|gloo/transport.*(Read|Write|writev|Socket)"
    r"|ncclRemoteError|NCCL communicator was aborted"
)


@dataclass(frozen=True)
class Attempt:
    """One start of the ranks: what all of an agent's ranks have in common."""

    request: LaunchRequest
    mesh: Mesh
    seats: RankAssignment
    meeting: Meeting
    board: Heartbeat
    restarts: int

    def blame(self, index: int, what: str) -> str:
        return f"Rank {self.seats.ranks[index]} ({self.board.activities()[index]}) {what}"


def main(attempt: Attempt, index: int, line: Connection, stack: IO[bytes], foreign: Sequence[Connection]) -> None:
    processes.die_with_parent()
    for connection in foreign:
        connection.close()
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stack, all_threads=False)
    _take_signals(attempt.board)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # What a killed rank printed must not be lost, and an accent must not end a run on an ASCII terminal.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        outcome = _run(attempt, index)
    except BaseException as error:
        outcome = LaunchResult(_explain(error, attempt, index))
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        line.send(outcome)
    # Leaving now would break the others' connections, and bury the first cause under their complaints.
    line.recv()
    dist.destroy_process_group()
    os._exit(0)


def _take_signals(board: Heartbeat) -> None:
    """A terminal or a scheduler signals the ranks themselves. A process that a rank forks must stay killable."""
    rank_process = os.getpid()

    def take(number: int, _frame: object) -> None:
        if os.getpid() == rank_process:
            board.signal = board.signal or number
        elif number == signal.SIGTERM:
            os._exit(128 + number)

    for number in STOP_SIGNALS:
        signal.signal(number, take)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _run(attempt: Attempt, index: int) -> LaunchResult:
    request, preloaded = attempt.request, set(sys.modules)
    sys.path[:0] = request.config.import_paths
    task = pkgutil.resolve_name(request.task) if isinstance(request.task, str) else pickle.loads(request.task)
    world = _join(attempt, index)
    result = task(request.config, world)
    world.activity = "finished"
    pickled = [cloudpickle.dumps(result) if world.rank == 0 else b""]
    if attempt.seats.launchers > 1:
        dist.broadcast_object_list(pickled, group=world.control)
    # With a GPU, some imports initialise CUDA, which must not happen before a fork.
    imported = [name for name in list(sys.modules) if name not in preloaded and name.startswith(PRELOADABLE)]
    return LaunchResult(None, pickled[0], [] if torch.cuda.device_count() else imported)


def _join(attempt: Attempt, index: int) -> World:
    config, seats, meeting, mesh = attempt.request.config, attempt.seats, attempt.meeting, attempt.mesh
    device, backend, rank = torch.device(resolve_device(config)), resolve_backend(config), seats.ranks[index]
    tuning.reuse_memory()
    torch.set_num_threads(tuning.share_cores(meeting.first_sharer + index, meeting.sharers, pin=device.type == "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", (seats.first_local_rank + index) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    store = meeting.rank_store(attempt.restarts)
    with tuning.background_threads():
        dist.init_process_group(backend, store=store, rank=rank, world_size=mesh.size(), timeout=BACKEND_TIMEOUT)
    control = new_group(range(mesh.size()), "gloo")
    restarts = attempt.restarts + meeting.outside_restarts
    return World(
        rank, mesh, device, backend, meeting.run_dir, seats.local_size, restarts, control, attempt.board, index
    )


def _peer_gone(error: BaseException) -> bool:
    if isinstance(error, dist.DistNetworkError) or (isinstance(error, RuntimeError) and PEER_GONE.search(str(error))):
        return True
    return error.__cause__ is not None and _peer_gone(error.__cause__)


def _explain(error: BaseException, attempt: Attempt, index: int) -> Failure:
    now = time.time()
    if _peer_gone(error):
        return Failure("echo", attempt.blame(index, f"lost contact with another rank: {error}"), now)
    if isinstance(error, LoadingError):  # samples are loaded ahead, so the rank's present job says nothing
        rank = attempt.seats.ranks[index]
        stage = attempt.mesh.coordinate(rank)["pp"]
        return Failure("crashed", f"Rank {rank} (stage {stage}, waiting for data): {error}", now)
    if isinstance(error, RefusedError | RunError | Interrupted):
        return Failure.of(error, now)
    if problem := disk_problem(error):
        return Failure("error", attempt.blame(index, f"stopped. {problem}"), now)
    first_line = str(error).strip().partition("\n")[0]
    headline = f"raised {type(error).__name__}" + (f": {first_line}" if first_line else "")
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in first_line:
        headline = f"ran out of memory. {MEMORY_ADVICE}"
    return Failure("crashed", attempt.blame(index, f"{headline}\n\n{format_traceback(error)}"), now)

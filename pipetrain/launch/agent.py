"""The agent: runs torch's elastic launcher, which starts this launcher's ranks and restarts them after a failure."""

import os
import pkgutil
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo, rendezvous_handler_registry
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.launcher import LaunchConfig, elastic_launch

from pipetrain.distributed import tuning
from pipetrain.distributed.devices import assign_ranks, resolve_mesh
from pipetrain.launch import processes, rank
from pipetrain.launch.messages import STARTED, Failure, LaunchRequest, LaunchResult, notify
from pipetrain.launch.rendezvous import Membership, join
from pipetrain.launch.watchdog import SILENT_SECONDS, Watchdog
from pipetrain.utils import torch_private
from pipetrain.utils.errors import Interrupted, RefusedError, RunError

NAME = "pipetrain"


def run(request: LaunchRequest, launcher: Connection) -> None:
    """Never returns: the process ends once the launcher has its result."""
    processes.adopt_orphans()
    _guarded(launcher, lambda: _launch(request, launcher))


def _launch(request: LaunchRequest, launcher: Connection) -> None:
    processes.die_with_parent()  # until there are ranks, a signal ends the fork server and so this process
    assignment = assign_ranks(request.config, resolve_mesh(request.config))
    if request.precheck:
        pkgutil.resolve_name(request.precheck)(request.config)
    # Elastic logs the rank that it blames, and TCPStore a backtrace when its host goes. Both would hide the cause.
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    membership = join(request, assignment, lambda text: notify(launcher, text))
    processes.die_with_parent(by=0)
    launcher.send(STARTED)
    if membership.first_sharer == 0 and (warning := tuning.crowding_warning(membership.sharers)):
        notify(launcher, warning)
    attempts = _Attempts(request, membership, launcher, stderr)
    rendezvous_handler_registry.register(NAME, lambda _: attempts)
    config = LaunchConfig(
        min_nodes=assignment.launchers,
        max_nodes=assignment.launchers,
        nproc_per_node=len(assignment.ranks),
        run_id=NAME,
        rdzv_backend=NAME,
        max_restarts=request.config.launch.max_restarts,
        start_method="fork",
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        signals_to_handle="SIGTERM",  # which is blocked here; the default list would undo nohup
    )
    torch_private.skip_elastic_name_lookups()
    try:
        elastic_launch(config, attempts.run_rank)()
    except (ChildFailedError, dist.DistError):
        time.sleep(2 * SILENT_SECONDS)  # the watchdog ends this process first, with the real cause
        raise


class _Attempts(StaticTCPRendezvous):
    """Gives each start of the ranks its own keys in the store and its own watchdog, which may refuse a restart."""

    def __init__(self, request: LaunchRequest, membership: Membership, launcher: Connection, stderr: int) -> None:
        assignment = membership.assignment
        super().__init__(membership.host, membership.port, assignment.launcher, assignment.launchers, NAME, 0)
        self._request, self._membership, self._launcher = request, membership, launcher
        self._started, self._stderr = 0, stderr

    def get_backend(self) -> str:
        return NAME

    def num_nodes_waiting(self) -> int:
        """Makes elastic restart even if it has seen no failure, as when a lone rank exits with status 0."""
        return 0 if self._thread.is_alive() else 1

    def next_rendezvous(self) -> RendezvousInfo:
        if self._started:
            self._thread.join()
        self._attempt = rank.Attempt(self._request, self._membership, self._started, self._stderr)
        self._started += 1
        self._thread: threading.Thread = threading.Thread(target=_guarded, args=(self._launcher, self._supervise))
        self._thread.start()
        address = RendezvousStoreInfo(self.master_addr, self.master_port)
        return RendezvousInfo(self._attempt.connect("elastic"), self.rank, self.world_size, address)

    def run_rank(self) -> None:
        self._launcher.close()
        os.dup2(self._stderr, 2)
        rank.main(self._attempt, int(os.environ["LOCAL_RANK"]))

    def _supervise(self) -> None:
        """Returns only if the ranks are to start again."""
        if result := Watchdog(self._attempt, self._launcher).watch():
            _finish(self._launcher, result)


def _guarded(launcher: Connection, function: Callable[[], None]) -> None:
    try:
        function()
    except (RefusedError, RunError, Interrupted) as error:
        _finish(launcher, LaunchResult(Failure.of(error)))
    except BaseException:
        _finish(launcher, LaunchResult(Failure("error", f"Could not run the ranks.\n\n{traceback.format_exc()}")))


def _finish(launcher: Connection, result: LaunchResult) -> NoReturn:
    """Leaves from any thread, as elastic may be waiting for a node that has gone."""
    try:
        processes.kill_descendants()
        launcher.send(result)
    finally:
        os._exit(0)

"""Opening the store at node 0's address, and admitting the launchers of one job to it. All that they store is JSON."""

import contextlib
import dataclasses
import hashlib
import ipaddress
import json
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from pipetrain.config.record import dotted
from pipetrain.distributed.devices import RankAssignment, resolve_backend
from pipetrain.distributed.tuning import allowed_cpus
from pipetrain.distributed.world import BACKEND_TIMEOUT
from pipetrain.launch.messages import LaunchRequest
from pipetrain.utils.errors import RefusedError, RunError

LOOPBACK = "127.0.0.1"
GREETING = b"pipetrain"
POLL_SECONDS = 0.02
# The settings in which the nodes of one job may differ, by prefix.
LOCAL_SETTINGS = (
    *("launch.node_rank", "launch.address", "launch.timeout", "launch.device", "import_paths", "from_environment"),
    *("data.prefetch", "deepspeed.config", "log.tensorboard", "log.loggers", "simulate"),
)


@dataclasses.dataclass(frozen=True)
class Membership:
    """What a launcher knows once all of them have joined."""

    assignment: RankAssignment
    host: str
    port: int
    round: int  # torchrun's store outlives its restarts and a script's launches, so each has a number
    store: dist.Store  # under the round's prefix; it keeps the server alive
    run_dir: Path  # rank 0's
    first_sharer: int  # this launcher's first rank among the `sharers` that run on the same CPUs
    sharers: int
    interfaces: dict[str, str]  # environment that tells gloo and NCCL where to listen
    outside_restarts: int

    def connect(self, prefix: str) -> dist.Store:
        return dist.PrefixStore(f"pipetrain{self.round}/{prefix}", _connect(self.host, self.port))


def join(request: LaunchRequest, assignment: RankAssignment, notify: Callable[[str], None]) -> Membership:
    """Waits for all launchers of the run, for at most `launch.timeout`."""
    deadline = time.monotonic() + request.config.launch.timeout
    host, port = assignment.address or (LOOPBACK, 0)
    under_torchrun = assignment.outside and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    job = job_digest(request, assignment) if assignment.launchers > 1 else {}
    server, greeting = None, GREETING + hashlib.sha256(json.dumps(job, sort_keys=True).encode()).digest()
    if assignment.launcher == 0 and not under_torchrun:
        server = _serve(host, port, assignment, partial(_address_dialled, port, greeting, deadline), notify)
        host, port = server.host, server.port
    node = {
        "job": job,
        "run_dir": str(request.run_dir),
        "cpus": [socket.gethostname(), allowed_cpus()],
        "restarts": int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) if assignment.outside else 0,
    }
    while True:
        try:
            with socket.create_connection((host, port), timeout=5) as probe:  # TCPStore's own retries are slow
                own, node["store"] = probe.getsockname()[0], probe.getpeername()[0]
                if not (server or assignment.outside):
                    probe.sendall(greeting)
                    probe.shutdown(socket.SHUT_WR)
                    probe.recv(1)  # until node 0 hangs up; see `_address_dialled`
            connection = server or _connect(str(node["store"]), port)
            number, store, nodes = _admit(connection, assignment, node, deadline, notify)
            break
        except (OSError, dist.DistError) as error:
            if time.monotonic() > deadline:
                raise RunError(
                    f"Could not join node 0 at {host}:{port} within launch.timeout: {error}. "
                    "Check launch.address, and that node 0 has started."
                ) from None
            time.sleep(5 * POLL_SECONDS)
    sharing = [launcher for launcher, other in enumerate(nodes) if other["cpus"] == node["cpus"]]
    # On node 0 its own name may lead to loopback, but the other nodes know where they reached it.
    reachable = next((at for at in [own, *(other["store"] for other in nodes)] if not _is_loopback(at)), LOOPBACK)
    return Membership(
        assignment=assignment,
        host=str(node["store"]),
        port=port,
        round=number,
        store=store,
        run_dir=Path(nodes[0]["run_dir"]),
        first_sharer=sharing.index(assignment.launcher) * len(assignment.ranks),
        sharers=len(sharing) * len(assignment.ranks),
        interfaces=_interfaces(reachable, one_machine=assignment.local_size == assignment.world_size),
        outside_restarts=max(other["restarts"] for other in nodes),  # torchrun counts them on each node
    )


def job_digest(request: LaunchRequest, assignment: RankAssignment) -> dict[str, str]:
    """A digest of each setting that the nodes must share, so that a refusal can name a key and show no value."""
    settings = dotted(dataclasses.asdict(request.config)) | {
        "launch.backend": resolve_backend(request.config),
        "the number of ranks": assignment.world_size,
        "the command": request.task if isinstance(request.task, str) else "",
    }

    def comparable(key: str, value: Any) -> Any:
        """A node may keep its copy of the data in another folder. The ranks compare the samples themselves."""
        if isinstance(value, list):
            return [comparable(key, item) for item in value]
        return Path(value).name if key.startswith("data.") and str(value).startswith("/") else value

    return {
        key: hashlib.sha256(ascii(comparable(key, value)).encode()).hexdigest()[:16]
        for key, value in settings.items()
        if not key.startswith(LOCAL_SETTINGS)
    }


def _admit(
    connection: dist.Store, assignment: RankAssignment, node: dict, deadline: float, notify: Callable[[str], None]
) -> tuple[int, dist.Store, list[dict]]:
    """Launcher 0 opens a round, and closes it when all have entered. The others enter the newest while it is open."""
    keys, leads = [f"node{launcher}" for launcher in range(assignment.launchers)], assignment.launcher == 0
    entered, refusals = connection.add("pipetrain/rounds", 1) if leads else None, 0
    while True:
        number = connection.add("pipetrain/rounds", 0)
        store = dist.PrefixStore(f"pipetrain{number}", connection)
        if leads:
            store.set(keys[0], json.dumps(node))
            if store.check(keys):
                store.add("closed", 1)
            if refusals < (refusals := store.add("refusals", 0)):
                notify(f"Turned a launcher away, and still waiting. {json.loads(store.get('refusal'))}")
        is_closed = store.check(["closed"])
        if is_closed and entered == number:
            return number, store, [json.loads(text) for text in store.multi_get(keys)]
        # A closed round may be this job's own, from before a restart or from a script's previous launch.
        is_over = is_closed and (assignment.outside or store.add("left", 0))
        if entered != number and not is_over and store.check(keys[:1]):
            _refuse_stranger(store, assignment, node["job"], claim=not (is_closed or assignment.outside))
            if not is_closed:
                store.set(keys[assignment.launcher], json.dumps(node))
                entered = number
        store.add(f"beats{assignment.launcher}", entered == number)
        if time.monotonic() > deadline:
            missing = ", ".join(assignment.name_of(at) for at, key in enumerate(keys) if not store.check([key]))
            if not missing:
                raise TimeoutError("a run that has all its nodes is there")
            raise RunError(f"Not every node reached {node['store']} within launch.timeout. Missing: {missing}.")
        time.sleep(POLL_SECONDS)


def _refuse_stranger(store: dist.Store, assignment: RankAssignment, job: dict[str, str], *, claim: bool) -> None:
    wanted = json.loads(store.get("node0"))["job"]
    if differing := [key.replace(".target.", ".", 1) for key in job | wanted if job.get(key) != wanted.get(key)]:
        reason = (
            f"The launcher of {assignment.name} has another job than {assignment.name_of(0)}: they differ in "
            f"{', '.join(differing)}. Give all nodes of a job the same settings, and each job its own address."
        )
    elif claim and store.add(f"claims{assignment.launcher}", 1) > 1 and _still_waits(store, assignment.launcher):
        reason = f"Two launchers claim to be {assignment.name}. Give each node its own launch.node_rank."
    else:
        return
    store.set("refusal", json.dumps(reason))
    store.add("refusals", 1)
    raise RefusedError(reason)


def _still_waits(store: dist.Store, launcher: int) -> bool:
    """A launcher that ended while it waited for the others leaves its place to its successor."""
    beats = store.add(f"beats{launcher}", 0)
    time.sleep(100 * POLL_SECONDS)
    return store.add(f"beats{launcher}", 0) > beats or store.check(["closed"])


def _serve(
    host: str, port: int, assignment: RankAssignment, dialled: Callable[[], str], notify: Callable[[str], None]
) -> dist.TCPStore:
    """Left to itself, TCPStore listens on every interface."""
    try:
        address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
        # Debian maps a machine's own name to 127.0.1.1, where no other node can reach it.
        if _is_loopback(address) and not _is_loopback(host) and assignment.local_size < assignment.world_size:
            if assignment.outside:  # this node's other launchers dial the loopback address
                notify(f"{host} is {address} here, so the store listens on every interface. Name it by its IP address.")
            address = "" if assignment.outside else dialled()
        listener = _listen(address, port)
    except OSError as error:
        raise RefusedError(
            f"Cannot listen at {host}:{port}: {error.strerror}. "
            "Give launch.address, or the launcher, an address of this machine and a free port."
        ) from None
    host, port = address or host, listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _address_dialled(port: int, greeting: bytes, deadline: float) -> str:
    """The address of this machine at which another node looks for the store. Nothing but its greeting is read."""
    with _listen("", port) as listener:
        listener.settimeout(1.0)
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError), listener.accept()[0] as caller:
                caller.settimeout(1.0)
                heard, address = caller.recv(len(greeting)), caller.getsockname()[0].removeprefix("::ffff:")
                # Another job on this machine would draw the store to loopback, where our nodes cannot reach it.
                if heard == greeting or (heard.startswith(GREETING) and not _is_loopback(address)):
                    listener.close()  # before the caller goes on to dial the store
                    return address
    raise RunError("No other node joined within launch.timeout. Check launch.address, and that they have started.")


def _listen(address: str, port: int) -> socket.socket:
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=1024, dualstack_ipv6=both)


def _connect(host: str, port: int) -> dist.TCPStore:
    store = dist.TCPStore(host, port, timeout=timedelta(seconds=60))
    store.set_timeout(BACKEND_TIMEOUT)
    return store


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _interfaces(address: str, *, one_machine: bool) -> dict[str, str]:
    """Left to itself, gloo listens at and advertises whatever the machine's name resolves to."""
    address = LOOPBACK if one_machine else address
    names = [name for name, entries in psutil.net_if_addrs().items() if address in (at.address for at in entries)]
    variables = ["GLOO_SOCKET_IFNAME", *(["NCCL_SOCKET_IFNAME"] if address == LOOPBACK else [])]
    return {variable: name for variable in variables for name in names if one_machine or variable not in os.environ}

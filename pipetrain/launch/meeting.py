"""How a run's agents find each other: a store at rank 0's address, which the ranks then use too."""

import ipaddress
import json
import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from pipetrain.distributed.devices import RankAssignment
from pipetrain.distributed.tuning import allowed_cpus
from pipetrain.distributed.world import BACKEND_TIMEOUT
from pipetrain.ir.mesh import Mesh
from pipetrain.launch.messages import LaunchRequest
from pipetrain.utils.errors import RefusedError, RunError

LOOPBACK = "127.0.0.1"
RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class Meeting:
    host: str
    port: int
    prefix: str
    store: dist.Store  # the agent's connection
    run_dir: Path  # rank 0's
    first_sharer: int  # this agent's first rank among the `sharers` that run on the same CPUs
    sharers: int
    interfaces: dict[str, str]  # environment that tells gloo and NCCL where to listen
    outside_restarts: int

    def rank_store(self, attempt: int) -> dist.Store:
        """A rank's own connection. Each attempt has its own keys, or ranks would dial their dead predecessors."""
        return dist.PrefixStore(f"{self.prefix}/ranks{attempt}", _connect(self.host, self.port))


def meet(request: LaunchRequest, mesh: Mesh, seats: RankAssignment) -> Meeting:
    """Wait for all agents of the run, for at most `launch.timeout`."""
    deadline = time.monotonic() + request.config.launch.timeout
    outside_restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) if seats.outside else 0
    prefix = f"pipetrain/{outside_restarts}"
    host, port = seats.address or (LOOPBACK, 0)
    one_machine = seats.local_size == mesh.size()
    if seats.outside and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        connection = _connect(host, port)  # torchrun's store, which outlives a script's successive launches
        prefix += f"/{connection.add(f'{prefix}/launches{seats.launcher}', 1)}"
    elif seats.launcher == 0:
        connection = _host(host, port, loopback_only=one_machine or _is_loopback(host))
    else:
        connection = _dial(host, port, prefix, deadline)
    store = dist.PrefixStore(prefix, connection)
    card = {
        "mesh": f"{mesh} on {seats.launchers} nodes",
        "run_dir": str(request.run_dir),
        "cpus": [socket.gethostname(), allowed_cpus()],
    }
    cards = _swap_cards(store, seats, card, deadline)
    sharing = [launcher for launcher, other in enumerate(cards) if other["cpus"] == card["cpus"]]
    return Meeting(
        host=host,
        port=connection.port,
        prefix=prefix,
        store=store,
        run_dir=Path(cards[0]["run_dir"]),
        first_sharer=sharing.index(seats.launcher) * len(seats.ranks),
        sharers=len(sharing) * len(seats.ranks),
        interfaces=_interfaces(LOOPBACK if one_machine else host, port),
        outside_restarts=outside_restarts,
    )


def _host(host: str, port: int, loopback_only: bool) -> dist.TCPStore:
    """Left to itself, TCPStore listens on every interface."""
    try:
        if loopback_only:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family, backlog=1024)
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, backlog=1024, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", port), backlog=1024)
    except OSError as error:
        raise RefusedError(
            f"Cannot listen at {host}:{port}: {error.strerror}. Choose another port for launch.address or the launcher."
        ) from None
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _connect(host: str, port: int) -> dist.TCPStore:
    store = dist.TCPStore(host, port, timeout=timedelta(seconds=60))
    store.set_timeout(BACKEND_TIMEOUT)
    return store


def _dial(host: str, port: int, prefix: str, deadline: float) -> dist.TCPStore:
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()  # TCPStore's own retries are slow and loud
            connection = _connect(host, port)
            if not connection.check([f"{prefix}/met"]):
                return connection
            problem = "a run that has all its nodes is there"  # perhaps a script's previous launch, about to close
        except (OSError, dist.DistError) as error:
            problem = str(error)
        if time.monotonic() > deadline:
            raise RunError(
                f"Could not join node 0 at {host}:{port} within launch.timeout: {problem}. "
                "Check launch.address, and that node 0 has started."
            )
        time.sleep(RETRY_SECONDS)


def _swap_cards(store: dist.Store, seats: RankAssignment, card: dict, deadline: float) -> list[dict]:
    keys = [f"card{launcher}" for launcher in range(seats.launchers)]
    try:
        if store.add(f"seat{seats.launcher}", 1) > 1:
            raise RefusedError(f"Two launchers claim to be {seats.name}. Give each node its own launch.node_rank.")
        store.set(keys[seats.launcher], json.dumps(card))
        while not store.check(keys):
            if time.monotonic() > deadline:
                missing = ", ".join(seats.name_of(at) for at, key in enumerate(keys) if not store.check([key]))
                raise RunError(f"Not every node started within launch.timeout. Missing: {missing}.")
            time.sleep(0.02)
        cards = [json.loads(text) for text in store.multi_get(keys)]
        store.set("met", "")
    except dist.DistError:
        raise RunError("Node 0 ended before all nodes had joined. Its output says why.") from None
    for launcher, other in enumerate(cards):
        if other["mesh"] != cards[0]["mesh"]:
            time.sleep(1.0)  # keep the store up until the others have seen it too
            raise RefusedError(
                f"The nodes disagree on the mesh: {seats.name_of(0)} has {cards[0]['mesh']}, "
                f"and {seats.name_of(launcher)} has {other['mesh']}. Give all of them the same config."
            )
    return cards


def _is_loopback(host: str) -> bool:
    """Other names are not resolved: a machine's own name often maps to loopback there and nowhere else."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _interfaces(host: str, port: int) -> dict[str, str]:
    """Loopback for one machine; else the interface that leads to node 0, unless the user has chosen one."""
    if _is_loopback(host):
        name = _interface_of(LOOPBACK) or "lo"
        return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # sends nothing; only picks the route
        own = probe.getsockname()[0]
    found = None if _is_loopback(own) or "GLOO_SOCKET_IFNAME" in os.environ else _interface_of(own)
    return {"GLOO_SOCKET_IFNAME": found} if found else {}


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)

"""Admission to a run, with threads in place of the launchers."""

import contextlib
import copy
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from pipetrain.distributed.devices import RankAssignment
from pipetrain.launch import rendezvous
from pipetrain.utils.errors import RefusedError, RunError
from tests.launch.program import make_config, wait_for


def assignment(launcher, port=0, launchers=2, outside=False):
    return RankAssignment(launcher, launchers, range(launcher, launcher + 1), 0, 1, ("127.0.0.1", port), outside)


def request(run_dir="run", **settings):
    return SimpleNamespace(task="train", config=make_config(**{"timeout": 30} | settings), run_dir=run_dir)


@pytest.mark.parametrize(
    ("key", "value", "is_same_job"),
    [
        ("launch.node_rank", 1, True),
        ("launch.address", "10.0.0.1:1", True),
        ("import_paths", ["/elsewhere"], True),
        ("data.path", ["/scratch/node1/a.txt"], True),
        ("data.path", ["/scratch/node0/b.txt"], False),
        ("model.target", {"_target_": "my.Net", "smoothing": 0.9}, False),
        ("train.init_from", "/runs/b/model", False),
        ("train.seed", 1, False),
        ("launch.max_restarts", 1, False),
    ],
)
def test_what_the_nodes_of_a_job_may_differ_in(key, value, is_same_job):
    ours = request()
    ours.config.data.path, ours.config.train.init_from = ["/scratch/node0/a.txt"], "/runs/a/model"
    theirs = copy.deepcopy(ours)
    group, _, name = key.rpartition(".")
    setattr(getattr(theirs.config, group) if group else theirs.config, name, value)
    assert (rendezvous.job_digest(ours, assignment(0)) == rendezvous.job_digest(theirs, assignment(1))) == is_same_job


def test_a_second_claimant_and_a_late_stranger_are_refused(port):
    def join(launcher, **settings):
        return rendezvous.join(request(**settings), assignment(launcher, port, launchers=3), notices.append)

    notices = []
    with ThreadPoolExecutor(3) as pool:
        first, *rivals = [pool.submit(join, launcher) for launcher in (0, 1, 1)]
        wait_for(lambda: notices and any(rival.done() for rival in rivals))
        last = join(2)
    assert sorted(str(rival.exception())[:32] for rival in rivals) == ["None", "Two launchers claim to be node 1"]
    assert first.result().round == last.round
    with pytest.raises(RefusedError, match=r"differ in mesh\.dp"):
        join(1, dp=2)


def test_a_node_that_ended_while_waiting_can_be_started_again(port):
    def join(launcher, **settings):
        return rendezvous.join(request(**settings), assignment(launcher, port, launchers=3), print)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(join, 0)
        with pytest.raises(RunError, match="Missing: node 2"):
            join(1, timeout=1)
        again = pool.submit(join, 1)
        store = dist.PrefixStore("pipetrain1", dist.TCPStore("127.0.0.1", port))
        beats = store.add("beats1", 0)
        wait_for(lambda: store.add("beats1", 0) > beats or again.done())
        last = join(2)
    assert first.result().round == again.result().round == last.round


def test_another_job_on_node_0s_machine_does_not_choose_the_stores_address(port):
    def call(address, greeting):
        with contextlib.suppress(ConnectionError), socket.create_connection((address, port), timeout=30) as caller:
            caller.sendall(greeting)
            return caller.recv(1) == b""

    with ThreadPoolExecutor(1) as pool:
        ours = rendezvous.GREETING + b"ours"
        dialled = pool.submit(rendezvous._address_dialled, port, ours, time.monotonic() + 30)
        wait_for(lambda: call("127.0.0.2", rendezvous.GREETING + b"else"))
        call("127.0.0.1", ours)
    assert dialled.result() == "127.0.0.1"


def test_launchers_under_torchrun_agree_on_the_round_whatever_it_has_counted(port, monkeypatch):
    def join(launcher, restarts):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        joining = pool.submit(rendezvous.join, request(), assignment(launcher, port, outside=True), print)
        time.sleep(0.3)
        return joining

    torchruns_store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listening(port))
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    with ThreadPoolExecutor(2) as pool:
        assert [each.result().round for each in [join(0, 0), join(1, 0)]] == [1, 1]
        early = join(1, 1)  # it finds the closed round of its previous life
        torchruns_store.add("pipetrain/rounds", 1)  # and then a round whose launcher 0 died as it began
        both = [join(0, 0).result(), early.result()]
    assert [(each.round, each.outside_restarts) for each in both] == [(3, 1), (3, 1)]


def listening(port):
    return rendezvous._listen("127.0.0.1", port).detach()


def test_the_users_interface_wins_on_several_machines(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "mine")
    assert "GLOO_SOCKET_IFNAME" not in rendezvous._interfaces("127.0.0.1", one_machine=False)
    assert rendezvous._interfaces("127.0.0.1", one_machine=True)["GLOO_SOCKET_IFNAME"].startswith("lo")

"""The agents' traffic during one attempt: all report to agent 0, which publishes the verdict."""

import json
import threading
import time
from dataclasses import asdict

import torch.distributed as dist

from pipetrain.distributed.devices import RankAssignment
from pipetrain.launch.messages import Failure
from pipetrain.launch.verdict import Status, Verdict

PERIOD_SECONDS = 0.2
FAREWELL_SECONDS = 2.0


class Link:
    """A thread does the talking, as a call to a store whose machine has vanished may never return."""

    def __init__(self, store: dist.Store, seats: RankAssignment, attempt: int) -> None:
        self._store, self._seats = dist.PrefixStore(f"agents{attempt}", store), seats
        self.status = Status()  # ours, to send
        self.others = {agent: Status() for agent in (range(1, seats.launchers) if seats.launcher == 0 else [0])}
        self.verdict: Verdict | None = None  # set by agent 0, received by the others
        self.broken = False
        self.speaks = True  # whether this is the agent that shows a failure on its node
        self._thread = threading.Thread(target=self._talk, daemon=True)
        if seats.launchers > 1:
            self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._thread.join(FAREWELL_SECONDS + 2 * PERIOD_SECONDS)

    def _talk(self) -> None:
        try:
            while self.verdict is None:
                self._exchange()
            self._part(self.verdict)
        except dist.DistError:
            self.broken = True

    def _exchange(self) -> None:
        store = self._store
        store.set(f"status{self._seats.launcher}", self.status.encode())
        keys = [f"status{agent}" for agent in self.others]
        if store.check(keys):
            self.others = dict(zip(self.others, map(Status.decode, store.multi_get(keys))))
        if store.check(["verdict"]):
            failure = json.loads(store.get("verdict"))
            self.verdict = Verdict(failure and Failure(**failure))
        else:
            time.sleep(PERIOD_SECONDS)

    def _part(self, verdict: Verdict) -> None:
        store, seats = self._store, self._seats
        if seats.launcher == 0:
            store.set("verdict", json.dumps(verdict.failure and asdict(verdict.failure)))
        if not any(failure.kind == "lost" for failure in self.status.failures):  # else our launcher is dead
            self.speaks = store.add(f"speaker{seats.ranks[0] - seats.first_local_rank}", 1) == 1
        store.add("parted", 1)
        deadline = time.monotonic() + FAREWELL_SECONDS
        while seats.launcher == 0 and store.add("parted", 0) < seats.launchers and time.monotonic() < deadline:
            time.sleep(0.01)  # the store may live in this process

"""Running one contender in one cell, within the series' time."""

import functools
import itertools
import os
import re
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.throughput import ours, pairs, peers
from benchmarks.throughput.results import Record, Results
from benchmarks.throughput.workloads import RANKS, Cell, save_model
from pipetrain import load_config
from pipetrain.config.schema import Config, LaunchConfig, MeshConfig
from pipetrain.distributed.world import World
from pipetrain.launch import launch
from pipetrain.utils.errors import Interrupted, RefusedError, RunError

MATMUL = "matmul"  # the contender under which a precision's matmul rates are recorded
LONG_STEP_SECONDS = 30
MOST_STEPS = 20

# Imported before the ranks are forked, so that no contender pays for them in time or memory.
PRELOAD = [
    "pipetrain.trainer.loop",
    "torch.distributed.pipelining",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.qwen2.modeling_qwen2",
]


@dataclass
class Series:
    results: Results
    scratch: Path
    rounds: int = 2
    seconds: float = 3.0  # of timed steps in a run
    patience: float = 180.0  # for any one step, compiling included
    deadline: float = float("inf")
    only: str = ""
    extra: Sequence[str] = ()  # further overrides of ours to try
    steps: int = 8  # timed in the finetune table
    profiles: int = 5  # made in the prediction table
    name: str = field(default_factory=lambda: time.strftime("%Y-%m-%d %H:%M:%S"))

    def runs(self, cell: Cell, contender: str) -> list[Record]:
        return [record for record in self.results.latest(cell.name, contender) if record["series"] == self.name]

    def alternate(
        self, entries: Iterable[tuple[Cell, str]], rounds: int | None = None, steps: int | None = None
    ) -> None:
        """Run each alone, in turn, until each has had its rounds. One that fails gets no more."""
        entries = list(dict.fromkeys(entries))
        for done in range(rounds or self.rounds):
            for cell, contender in entries:
                if self._is_due(cell, contender, done):
                    self.run(cell, contender, steps)

    def pair(self, cell: Cell, contenders: Iterable[str], rounds: int | None = None) -> None:
        """Run each beside our defaults until it has had its rounds. One whose step alone is long gets only one."""
        self.alternate([(cell, ours.NAME)], 1)
        contenders = [name for name in dict.fromkeys(contenders) if name != ours.NAME]
        for done in range(rounds or self.rounds):
            for contender in contenders:
                if self._is_due(cell, contender, done) and not (done and self._is_long(cell, contender)):
                    self.run_paired(cell, contender)

    def _is_due(self, cell: Cell, contender: str, rounds_done: int) -> bool:
        runs = self.runs(cell, contender)
        return len(runs) <= rounds_done and not any("error" in run or "alike" in run for run in runs)

    def run(self, cell: Cell, contender: str, steps: int | None = None) -> None:
        warm_up, timed = self.step_counts(cell, contender)
        steps = steps or warm_up + timed

        def measure() -> Record:
            if contender.startswith(ours.NAME):
                record = self._measure(ours.train, self.our_config(cell, contender, steps), cell, contender)
            else:
                peer = peers.Peer(contender)
                task = functools.partial(peers.train, peer, cell, self.model_folder(cell), steps)
                record = self._measure(task, self._config(peer.ranks), cell, contender)
            seconds = [end - previous for previous, end in itertools.pairwise(record.pop("ends"))]
            return record | {"seconds": seconds[warm_up - 1 :], "first_timed_step": warm_up + 1}

        self._attempt(cell, contender, steps, measure)

    def run_paired(self, cell: Cell, contender: str) -> None:
        warm_up, timed = self.step_counts(cell, contender)
        steps = warm_up + timed + 1  # of ours, which has the first and the last

        def measure() -> Record:
            if contender.startswith(ours.NAME):
                task = functools.partial(pairs.against_settings, self.our_config(cell, contender, steps), cell)
            else:
                task = functools.partial(pairs.against_peer, peers.Peer(contender), cell, self.model_folder(cell))
            record = self._measure(task, self.our_config(cell, ours.NAME, steps), cell, contender)
            del record["peak_bytes"]  # of both together
            return record if "alike" in record else record | {"ratios": record["ratios"][warm_up:]}

        self._attempt(cell, contender, steps, measure)

    def study(
        self, cell: Cell, label: str, contender: str, task: Callable[[Config, World], Record], steps: int
    ) -> None:
        config = self.our_config(cell, contender, steps)
        self._attempt(cell, label, steps, lambda: self._measure(task, config, cell, label))

    def step_counts(self, cell: Cell, contender: str) -> tuple[int, int]:
        """To warm up, and to time. Memory still grows in the second step, at a cost that only a long step hides."""
        if self._is_long(cell, contender):
            return 1, 1
        return 2, max(2, min(MOST_STEPS, int(self.seconds / self.estimate(cell, contender))))

    def _is_long(self, cell: Cell, contender: str) -> bool:
        return self.estimate(cell, contender) > LONG_STEP_SECONDS

    def _attempt(self, cell: Cell, contender: str, steps: int, measure: Callable[[], Record]) -> None:
        if not self.admits(cell, contender, steps * self.estimate(cell, contender)):
            return
        start = time.monotonic()
        try:
            record, outcome = measure(), "done"
        except (RefusedError, RunError) as error:
            with self.log(cell, contender).open("a") as log:
                log.write(f"{error}\n")
            record = {"error": str(error).partition("\n")[0][:200]}
            outcome = f"failed: {record['error']}"
        self.record(cell.name, contender, record)
        if result := self.results.get(cell.name, contender):
            outcome = f"{result.seconds:.3f} s a step"
        say(f"{cell.name}: {contender}: {outcome} (the run took {time.monotonic() - start:.0f} s)")

    def our_config(self, cell: Cell, contender: str, steps: int) -> Config:
        overrides = ours.overrides(contender, cell, self.model_folder(cell), steps)
        return load_config([*overrides, f"launch.timeout={self.patience}"])

    def admits(self, cell: Cell, contender: str, seconds: float) -> bool:
        if contender != ours.NAME and not re.search(self.only, contender):
            return False
        if time.monotonic() + seconds > self.deadline:
            say(f"{cell.name}: {contender}: left out, as --minutes would be passed")
        return time.monotonic() + seconds <= self.deadline

    def record(self, cell: str, contender: str, values: Record) -> None:
        self.results.add({"series": self.name, "cell": cell, "contender": contender, **values})

    def estimate(self, cell: Cell, contender: str) -> float:
        """Seconds a step: as measured, else as a like contender's, else from the cell's arithmetic."""
        rates, is_ours = self.matmul(cell.precision), contender.startswith(ours.NAME)
        alike = [name for name in self.results.contenders(cell.name) if name.startswith(ours.NAME) == is_ours]
        if known := self.results.get(cell.name, contender) or self.results.fastest(cell.name, alike):
            return known.seconds
        return 1.5 * cell.flops / rates["peak" if is_ours else "eager"]

    def matmul(self, precision: str) -> Record:
        found = self.results.latest(precision, MATMUL)
        if not found or found[-1]["series"] != self.name:
            rates = launch(functools.partial(_matmul_rates, precision), self._config(RANKS), self.scratch)
            self.record(precision, MATMUL, rates)
        return self.results.latest(precision, MATMUL)[-1]

    def model_folder(self, cell: Cell) -> Path:
        folder = self.scratch / cell.workload
        if not folder.exists():
            launch(lambda config, world: save_model(cell.workload, folder), self._config(1), folder, preload=PRELOAD)
        return folder

    def log(self, cell: Cell, contender: str) -> Path:
        folder = self.results.path.absolute().with_suffix(".logs")
        folder.mkdir(parents=True, exist_ok=True)
        return folder / re.sub(r"\W+", "_", f"{cell.name} {contender}")

    def _config(self, ranks: int) -> Config:
        return Config(mesh=MeshConfig(pp=ranks), launch=LaunchConfig(device="cpu", timeout=self.patience))

    def _measure(self, task: Callable, config: Config, cell: Cell, contender: str) -> Record:
        run_dir, log = self.scratch / "run", self.log(cell, contender)
        run_dir.mkdir()
        log.write_text("")
        try:
            return launch(functools.partial(_measured, task, log), config, run_dir, preload=PRELOAD)
        finally:
            shutil.rmtree(run_dir)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _measured(task: Callable, log: Path, config: Config, world: World) -> Record:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ["PIPETRAIN_CACHE"] = str(world.run_dir / "cache")  # a stored plan would leave planning out of our memory
    before = _resident("VmRSS")
    record = task(config, world)
    if world.stop_signal:
        raise Interrupted(world.stop_signal)
    peaks: list[Any] = [None] * world.mesh.size()
    dist.all_gather_object(peaks, _resident("VmHWM") - before, group=world.control)
    return record | {"peak_bytes": peaks}


def _resident(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])


def _matmul_rates(precision: str, config: Config, world: World) -> Record:
    """FLOP/s of all cores at once: `eager` for a linear layer's three matmuls, `peak` by the best route.

    fp32 routes count towards bf16's peak, since without native bf16 they are the fastest way to the same result.
    """

    def seconds(function: Callable, *operands: torch.Tensor) -> float:
        times: list[float] = []
        while len(times) < 2 or sum(times) < 0.1:
            start = time.perf_counter()
            function(*operands)
            times.append(time.perf_counter() - start)
        return min(times)

    def layouts(dtype: torch.dtype, size: int) -> list[float]:
        a, b = torch.randn(2, size, size).to(dtype)
        return [2 * size**3 / seconds(torch.mm, *pair) for pair in [(a, b.T), (a, b), (a.T, b)]]

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    eager = statistics.harmonic_mean(layouts(dtype, 384))
    routes = layouts(torch.float32, 1024)
    if eager > min(routes):
        routes += layouts(dtype, 1024)
    if torch.backends.mkldnn.is_available():
        routes.append(
            2 * 1024**3 / seconds(torch.nn.functional.linear, *(x.to_mkldnn() for x in torch.randn(2, 1024, 1024)))
        )
    rates = torch.tensor([eager, max(routes)], dtype=torch.float64)
    dist.all_reduce(rates)
    return dict(zip(["eager", "peak"], rates.tolist()))

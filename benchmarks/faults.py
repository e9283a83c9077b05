"""Kill a training run again and again, and check that it ends exactly as an unbroken one does.

    python benchmarks/faults.py --kills 30 --seed 0 [OVERRIDES]

Each kill is a SIGKILL to the launcher or to one of its ranks, during start-up, a step or a save. The same command is
then run again. Only processes that this script started are signalled.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

VOCABULARY, WIDTH, LENGTH = 64, 128, 8
SAVE_EVERY = 2
STEPS_PER_KILL = 8  # well above what an attempt gets through before its kill, so that the run outlasts them all
RANK_GENERATION = 3
EXIT_SECONDS = 10
PATIENCE_SECONDS = 600
MOMENTS = ("save", "step", "save", "step", "start-up")
RECIPE = {
    "model": {"_target_": "faults.TinyModel"},
    "data": {"train": {"_target_": "faults.Rows"}},
    "mesh": {"pp": 2},
    "optim": {"kind": "adamw", "lr": 0.003},
    "lr_schedule": {"kind": "cosine", "warmup_steps": 3},
    "train": {"batch_size": 8, "microbatch_size": 2},
    "checkpoint": {"every": SAVE_EVERY},
}


class TinyModel(nn.Module):
    """Has each kind of state that a resume could lose: a tied weight, running statistics and dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(4)
        )
        self.norm = nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens).flatten(0, 1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return nn.functional.cross_entropy(self.head(self.norm(hidden)) / WIDTH**0.5, labels.flatten())


class Rows:
    def __len__(self) -> int:
        return 45  # epochs end often, and with a short batch

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        time.sleep(0.004)  # keeps a step long enough to aim at, on any machine
        tokens = torch.randint(VOCABULARY, (LENGTH + 1,), generator=torch.Generator().manual_seed(index))
        return {"tokens": tokens[:-1], "labels": tokens[1:]}


class Failed(Exception):
    pass


class Run:
    """One run folder, and the attempt that is using it."""

    def __init__(self, folder: Path, arguments: list[str]) -> None:
        self.folder, self.log = folder, folder.with_suffix(".log")
        self.command = [sys.executable, "-m", "pipetrain", *arguments, f"hydra.run.dir='{folder}'"]
        self.known: set[psutil.Process] = set()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        paths = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        with open(self.log, "wb") as log:
            self.launcher = subprocess.Popen(self.command, stdout=log, stderr=log, env=environment)
        self.known = {psutil.Process(self.launcher.pid)}
        try:
            yield
        finally:
            self.generations()
            for process in self.survivors():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.launcher.wait()

    def generations(self) -> list[list[psutil.Process]]:
        """The launcher, the fork server, the agent, the ranks and their data workers, as far as they have started."""
        found, generation = [], [process for process in self.survivors() if process.pid == self.launcher.pid]
        while generation:
            found.append(generation)
            self.known.update(generation)
            parents, generation = generation, []
            for parent in parents:
                with contextlib.suppress(psutil.NoSuchProcess):
                    generation += parent.children()
        return found

    def survivors(self) -> list[psutil.Process]:
        alive = []
        for process in self.known:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def wait_until(self, condition: Callable[[], bool], what: str, pause: float = 0.02) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"The run did not reach {what}")
            time.sleep(pause)

    def wait_for_first_step(self) -> None:
        self.wait_until(lambda: b" loss " in self.log.read_bytes(), "a step")

    def saving(self) -> bool:
        return any(self.folder.glob("checkpoints/.unfinished_step_*"))

    def finish(self) -> None:
        if self.launcher.wait(PATIENCE_SECONDS):
            raise self.failure("The run failed")

    def failure(self, what: str) -> Failed:
        return Failed(f"{what} (exit status {self.launcher.poll()}). Its output:\n{self.log.read_text()}")

    def history(self) -> list[tuple[object, ...]]:
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [tuple(line[name] for name in ("step", "loss", "grad_norm", "lr", "loss_scale")) for line in lines]


def kill_once(run: Run, moment: str, launcher: bool, chance: random.Random, start_up_seconds: float) -> bool:
    """Start the run and kill one of its processes. Returns whether a save was under way."""
    delay, pick = chance.random(), chance.random()
    with run.attempt():
        if moment == "start-up":
            time.sleep(delay * start_up_seconds * 0.9)
        else:
            run.wait_for_first_step()
            time.sleep(delay * 0.15)
        generations = run.generations()  # found beforehand, since a save is soon over
        if moment == "save":
            run.wait_until(run.saving, "a save", pause=0.001)
            time.sleep(delay * 0.003)
        if run.launcher.poll() is not None:
            raise run.failure("The run ended before its kill")
        victims = generations[0] if launcher else generations[: RANK_GENERATION + 1][-1]
        victim = victims[int(pick * len(victims))]
        victim.kill()
        killed_at, in_save = time.monotonic(), moment != "start-up" and run.saving()
        while survivors := run.survivors():
            if time.monotonic() - killed_at > EXIT_SECONDS:
                raise run.failure(f"{survivors} outlived the kill by {EXIT_SECONDS} s")
            time.sleep(0.02)
        seconds = time.monotonic() - killed_at
        if run.launcher.wait() == 0:
            raise run.failure("A killed run reported success")
    who = "the launcher" if victim.pid == run.launcher.pid else "a rank" if len(victims) > 1 else "its youngest process"
    during = "a save" if in_save else "start-up" if moment == "start-up" else "a step"
    print(f"killed {who} during {during}; all processes ended in {seconds:.1f} s", flush=True)
    return in_save


def trial(folder: Path, kills: int, seed: int, overrides: list[str]) -> None:
    steps = STEPS_PER_KILL * (kills + 2)
    recipe = folder / "recipe.yaml"
    recipe.write_text(json.dumps(RECIPE))
    arguments = [f"recipe='{recipe}'", f"train.steps={steps}", *overrides]
    unbroken, broken = Run(folder / "unbroken", arguments), Run(folder / "broken", arguments)

    started = time.monotonic()
    with unbroken.attempt():
        unbroken.wait_for_first_step()
        start_up_seconds = time.monotonic() - started
        unbroken.finish()

    chance = random.Random(seed)
    faults = [(MOMENTS[number % len(MOMENTS)], number % 3 == 1) for number in range(kills)]
    chance.shuffle(faults)
    in_saves = [kill_once(broken, moment, launcher, chance, start_up_seconds) for moment, launcher in faults]
    while not any(in_saves):  # every kill that was aimed at a save came too late
        in_saves.append(kill_once(broken, "save", False, chance, start_up_seconds))
    with broken.attempt():
        broken.finish()

    weights = [(run.folder / "model/model.safetensors").read_bytes() for run in (unbroken, broken)]
    if weights[0] != weights[1]:
        raise Failed("The final weights differ from the unbroken run's.")
    if broken.history() != unbroken.history():
        raise Failed("metrics.jsonl differs from the unbroken run's.")
    if broken.saving() or any(broken.folder.glob("set_aside/*damaged*")):
        raise Failed("A kill left an unfinished or a damaged checkpoint behind.")
    print(f"{len(in_saves)} kills, {sum(in_saves)} during saves: the weights and all {steps} steps are bit-identical.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims and the moments")
    parser.add_argument("--folder", type=Path, help="a new folder in which to keep both runs")
    parser.add_argument("overrides", nargs="*", help="for pipetrain, such as mesh.dp=2 mesh.zero=1")
    options = parser.parse_args()
    if options.folder and options.folder.exists():
        parser.error(f"--folder: {options.folder} already exists")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            trial(folder, options.kills, options.seed, options.overrides)
        except Failed as failure:
            sys.exit(str(failure))


if __name__ == "__main__":
    main()

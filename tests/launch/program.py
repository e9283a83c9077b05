"""A small program that launches ranks as the command line does, and the means to drive it from outside."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from pipetrain.config.schema import Config, LaunchConfig, MeshConfig, ModelConfig
from pipetrain.ir.plan import Job, Kind
from pipetrain.launch import launch
from pipetrain.utils.errors import Interrupted, RefusedError, RunError

MODULE = "tests.launch.program"
ROOT = Path(__file__).parents[2]
PATIENCE = 120


def make_config(pp=2, dp=1, tp=1, **settings):
    return Config(
        mesh=MeshConfig(pp=pp, dp=dp, tp=tp),
        model=ModelConfig(kind="custom"),
        launch=LaunchConfig(**{"device": "cpu"} | settings),
    )


def announce(world):
    (world.run_dir / f"pid{world.rank}.part").write_text(str(os.getpid()))
    (world.run_dir / f"pid{world.rank}.part").rename(world.run_dir / f"pid{world.rank}")


def total(world, value):
    import torch

    value = torch.tensor([value])
    torch.distributed.all_reduce(value, group=world.control)
    return value.item()


def describe(config, world):
    return {"sum": total(world, world.rank), "pp": world.mesh.size("pp"), "run_dir": str(world.run_dir)}


def steps(config, world):
    """Steps until asked to stop."""
    world.activity = Job(Kind.FORWARD, world.coordinate["pp"], 3)
    while not total(world, world.stop_signal or 0):
        announce(world)
        time.sleep(0.05)
    return "saved"


def talkative_steps(config, world):
    steps(config, world)
    for stream in (sys.stdout, sys.stderr):
        print("saving", file=stream, flush=True)
    (world.run_dir / f"saved{world.rank}").touch()
    total(world, 0)
    raise Interrupted(signal.SIGINT)


def endless_step(config, world):
    assert world.stop_signal is None
    total(world, 0)  # no rank announces itself before all have looked
    endless_set_up(config, world)


def endless_set_up(config, world):
    announce(world)
    time.sleep(PATIENCE * 2)


def last_rank_raises(config, world):
    world.activity = Job(Kind.BACKWARD, world.coordinate["pp"], 1)
    if world.rank == world.mesh.size() - 1:
        raise ValueError("bad sample")
    total(world, 1)


def last_rank_dies_once(config, world):
    if world.restarts == 0 and world.rank == world.mesh.size() - 1:
        os.kill(os.getpid(), 9)
    return total(world, world.restarts)


def last_launcher_dies_once(config, world):
    """The last rank's launcher is killed, which only its own torchrun sees."""
    if total(world, world.restarts) == 0:
        if world.rank == world.mesh.size() - 1:
            os.kill(psutil.Process().parents()[2].pid, 9)
        time.sleep(PATIENCE)
    return world.restarts


def main(run_dir, settings, *tasks):
    status = 0
    for task in tasks:
        try:
            result = launch(f"{MODULE}.{task}", make_config(**json.loads(settings)), Path(run_dir))
            sys.stdout.write(json.dumps(result) + "\n")
        except Interrupted as error:
            return 128 + error.signal
        except (RefusedError, RunError) as error:
            sys.stderr.write(f"{error}\n")
            status = 2 if isinstance(error, RefusedError) else 1
    return status


class Program:
    def __init__(self, run_dir, *tasks, under=(), **settings):
        self.run_dir, self.family = run_dir, []
        command = [sys.executable, *under, *(() if under else ["-m"]), MODULE, run_dir, json.dumps(settings), *tasks]
        self.process = subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
        )

    def rank_process(self, rank):
        wait_for(lambda: (self.run_dir / f"pid{rank}").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.stderr.read()
        self.family = psutil.Process(self.process.pid).children(recursive=True)
        return psutil.Process(int((self.run_dir / f"pid{rank}").read_text()))

    def finish(self, seconds=PATIENCE):
        """The exit status. Every process of the run holds the pipes, so this also waits for orphans."""
        self.out, self.err = self.process.communicate(timeout=seconds)
        self.results = [json.loads(line) for line in self.out.splitlines() if not line.startswith("[")]
        wait_for(lambda: not any(map(running, self.family)), 10)
        return self.process.returncode

    def stop(self):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, 9)
            self.process.wait()


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


if __name__ == "__main__":
    sys.exit(main(*(argument for argument in sys.argv[1:] if not argument.startswith("--local_rank"))))

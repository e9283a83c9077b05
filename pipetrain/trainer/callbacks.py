"""The user's callbacks, which run on every rank. See docs/callbacks.md."""

import difflib
import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pipetrain.config import instantiate
from pipetrain.config.schema import Config
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.utils.errors import RefusedError, RunError, refusing, suggest
from pipetrain.utils.tracebacks import format_traceback

EVENTS = {
    "on_start": ("run",),
    "on_step": ("run", "metrics"),
    "on_evaluation": ("run", "metrics"),
    "on_save": ("run", "path"),
    "on_end": ("run", "summary"),
}
_REQUESTS = ("evaluate", "save", "stop")
_SERVES = {"on_evaluation": "evaluate", "on_save": "save"}


@dataclass
class Run:
    """What a callback sees of the run. A request on any rank is followed by all."""

    config: Config
    run_dir: Path
    rank: int
    step: int = 0  # the steps done
    total_steps: int | None = None  # None for a stream of unknown length
    _requests: set[str] = field(default_factory=set, repr=False)
    _has_eval: bool = field(default=False, repr=False)

    def evaluate(self) -> None:
        if not self._has_eval:
            raise RuntimeError("run.evaluate() was called, but the run has no evaluation data.")
        self._requests.add("evaluate")

    def save(self) -> None:
        self._requests.add("save")

    def stop(self) -> None:
        self._requests.add("stop")


class Callbacks:
    """Every rank calls its methods at the same points. Without callbacks they do nothing."""

    def __init__(self, config: Config, world: World) -> None:
        self._world, self._run = world, Run(config, Path(world.run_dir), world.rank)
        self._callbacks: dict[str, Any] = {}
        self.asked: set[str] = set()  # the same on all ranks, until it is served
        self.failure: str | None = None  # likewise. No callback is called after one.
        for number, spec in enumerate(config.train.callbacks):
            key = f"train.callbacks.{number}"
            name, callback = f"{key} ({spec['_target_']})", instantiate.build(key, spec)
            _check_methods(name, callback)
            self._callbacks[name] = callback

    def hear(self, event: str) -> bool:
        return any(hasattr(callback, event) for callback in self._callbacks.values())

    def start(self, step: int, total_steps: int | None, *, has_eval: bool) -> None:
        """What is asked for now is done after the first step."""
        self._run.step, self._run.total_steps, self._run._has_eval = step, total_steps, has_eval
        for name, callback in self._callbacks.items():
            if hasattr(callback, "on_start"):
                self._world.activity = f"calling on_start of {name}"
                with refusing(f"{name} failed in on_start"):
                    callback.on_start(self._run)

    def step(self, metrics: dict[str, Any], total_steps: int | None) -> None:
        self._run.step, self._run.total_steps = metrics["step"], total_steps
        self.tell("on_step", metrics)

    def tell(self, event: str, argument: Any) -> None:
        """Collective."""
        if self._callbacks and not self.failure:
            self._agree(self._call(event, argument))
            self.asked.discard(_SERVES.get(event, ""))

    def check(self) -> None:
        """End the run if a callback has raised. Call it once the step is saved."""
        if self.failure:
            raise RunError(
                f"{self.failure}\n\nStep {self._run.step} is saved, and the same command goes on from there."
            )

    def _call(self, event: str, argument: Any) -> str | None:
        for name, callback in self._callbacks.items():
            if hasattr(callback, event):
                self._world.activity = f"calling {event} of {name}"
                try:
                    getattr(callback, event)(self._run, dict(argument) if isinstance(argument, dict) else argument)
                except Exception as error:
                    return (
                        f"{name} failed in {event} on rank {self._world.rank}: {type(error).__name__}: {error}\n\n"
                        + format_traceback(error)
                    )
        return None

    def _agree(self, failure: str | None) -> None:
        own = self._run._requests & set(_REQUESTS)  # a copy, as a callback's own thread may add to them
        self._run._requests -= own
        self._world.activity = "waiting for the other ranks' callbacks"
        flags = torch.tensor([failure is not None, *(name in own for name in _REQUESTS)], device="cpu").int()
        dist.all_reduce(flags, group=self._world.control)
        has_failed, *asked = flags.tolist()
        self.asked.update(name for name, count in zip(_REQUESTS, asked) if count)
        if has_failed:
            self.failure = next(filter(None, all_gather_json(failure, self._world.control)))


def _check_methods(name: str, callback: Any) -> None:
    """A method that is never called would go unnoticed."""
    events = ", ".join(f"{event}({', '.join(arguments)})" for event, arguments in EVENTS.items())
    for method in dir(callback):
        if method in EVENTS:
            with refusing(f"{name}: {method} must take ({', '.join(EVENTS[method])})"):
                inspect.signature(getattr(callback, method)).bind(*EVENTS[method])
        elif _looks_like_event(method) and callable(getattr(type(callback), method, None)):
            raise RefusedError(f"{name} has {method}, which is no event.{suggest(method, EVENTS)} They are {events}.")
    if not any(hasattr(callback, event) for event in EVENTS):
        raise RefusedError(f"{name} has none of the methods {events}.")


def _looks_like_event(name: str) -> bool:
    is_near = name[0] != "_" and difflib.get_close_matches(name.lower(), EVENTS, cutoff=0.85)
    return name.startswith("on_") or bool(is_near)

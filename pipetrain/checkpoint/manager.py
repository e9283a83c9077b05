"""A run's checkpoints: choosing the one to resume from, and saving new ones in the background."""

import threading
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from pipetrain import run_folder
from pipetrain.checkpoint import resume
from pipetrain.checkpoint.data_file import Staging
from pipetrain.checkpoint.index import DamagedError
from pipetrain.checkpoint.reader import Checkpoint, candidates, open_numbered
from pipetrain.checkpoint.writer import UNFINISHED, Save, remove
from pipetrain.config.record import changed_settings, settings_of
from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError, RunError
from pipetrain.launch.world import World
from pipetrain.run_folder import CHECKPOINTS, MODEL, notice
from pipetrain.shard import Shard

T = TypeVar("T")


class Checkpoints:
    """Every rank makes one, and calls `find` once before any `save`."""

    def __init__(self, config: Config, world: World, model_shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._config = config.checkpoint
        self._settings = settings_of(config)
        self._world = world
        self._model_shapes = model_shapes
        self._run_dir = Path(world.run_dir)
        self._folder = self._run_dir / CHECKPOINTS
        # A gloo group used for nothing else, so that the background thread's messages cannot cross training's.
        self._group = world.new_group(list(range(world.mesh.size)), backend="gloo")
        self._staging = Staging()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._newest: Path | None = None
        self._named: Path | None = None  # the checkpoint that the user gave by path: never removed by this run

    def find(self) -> Checkpoint | None:
        """The verified checkpoint to resume from, or None to start afresh. Collective."""
        self._world.activity = "looking for a checkpoint"
        self._check_folder_is_shared()
        paths, named = self._on_rank_0(self._candidates)
        damaged: dict[Path, str] = {}
        for path in paths:
            faults = [fault for fault in self._on_all(partial(self._damage, path, numbered=path != named)) if fault]
            if not faults:
                break
            damaged[path] = faults[0]
        else:
            if damaged:
                raise RefusedError(
                    "\n".join(damaged.values()) + "\nThere is no usable checkpoint to resume from, and nothing was "
                    "changed. Restore one, or start afresh in another folder with hydra.run.dir."
                )
            self._on_rank_0(self._start_afresh)
            return None
        self._newest = self._on_rank_0(lambda: self._adopt(Checkpoint(path), damaged, named is not None))
        self._named = self._newest.resolve() if named else None
        return Checkpoint(self._newest)

    def save(self, step: int, shards: Mapping[str, Shard], state: dict[str, Any], *, wait: bool = False) -> None:
        """Copy the shards, and write them in the background. Collective; `state` is rank 0's.

        With `wait` it writes at once from live memory, and needs no room for a copy. A step is saved only once.
        """
        self.wait()
        path = self._folder / f"step_{step}"
        if self._newest is not None and path.resolve() == self._newest.resolve():
            return
        self._world.activity = "saving a checkpoint"
        save = Save(path, self._world.rank, step, shards, state, self._settings)
        tensors = [shard.data.detach() for shard in shards.values()]
        blocks = self._staging.stream(tensors) if wait else self._staging.snapshot(tensors)

        def write() -> None:
            try:
                save.run(blocks, self._group, self._config.keep, self._named)
                self._newest = path
            except BaseException as error:
                self._failure = error

        if wait:
            write()
            self.poll()
        else:  # a daemon, so that a failing rank exits at once: a half-written save is harmless
            self._thread = threading.Thread(target=write, name="checkpoint", daemon=True)
            self._thread.start()

    def poll(self) -> None:
        """Raise if the background save has failed. Free enough to call at every step."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def wait(self) -> None:
        """Return once the last save is whole and visible."""
        if self._thread is not None:
            self._world.activity = "waiting for a checkpoint to be written"
            self._thread.join()
            self._thread = None
        self.poll()

    def newest(self) -> Checkpoint | None:
        """The checkpoint that this run saved last, or else resumed from."""
        self.wait()
        return None if self._newest is None else Checkpoint(self._newest)

    def _candidates(self) -> tuple[list[Path], Path | None]:
        """The checkpoints to try, in order, and the path that the user gave, if that is where they come from."""
        for leftover in self._folder.glob(UNFINISHED + "*"):
            remove(leftover)
        own, choice = run_folder.checkpoint_paths(self._folder), self._config.resume
        if choice == "auto" or (own and self._world.restarts):
            return own, None
        if choice != "never":
            named = Path(choice).expanduser()
            return candidates(named), named
        if own:
            raise RefusedError(f"checkpoint.resume=never, but the run folder already holds {own[0]}.")
        return [], None

    def _damage(self, path: Path, numbered: bool) -> str | None:
        try:
            checkpoint = open_numbered(path) if numbered else Checkpoint(path)
            resume.check_model(checkpoint, self._model_shapes, self._settings)
            checkpoint.verify(self._world.rank, self._world.mesh.size)
        except DamagedError as error:
            return str(error)
        return None

    def _start_afresh(self) -> None:
        if self._run_dir / MODEL in run_folder.results(self._run_dir):
            raise RefusedError(
                f"The run folder {self._run_dir} holds a finished {MODEL}/ but no checkpoint to resume from, and "
                "starting again would replace it. Move it away, or choose another folder with hydra.run.dir."
            )

    def _adopt(self, checkpoint: Checkpoint, damaged: Mapping[Path, str], named: bool) -> Path:
        for path, fault in damaged.items():
            if path.parent.resolve() == self._folder.resolve():
                fault += f" Moved it to {path.rename(run_folder.place_aside(self._run_dir, f'{path.name}_damaged'))}."
            notice(f"{fault} Using the previous checkpoint instead.")
        if named:
            resume.clear_way(self._run_dir, checkpoint)
        notice(f"Resuming after step {checkpoint.step}, from {checkpoint.path}.")
        # Changes since this folder's last run have been told already, from .hydra/.
        if named and (changes := changed_settings(checkpoint.index.settings, self._settings)):
            notice(f"Settings that differ from the checkpoint's: {'; '.join(changes)}.")
        if self._run_dir / MODEL in run_folder.results(self._run_dir):
            notice(f"{self._run_dir / MODEL} will be replaced when this run ends.")
        return checkpoint.path

    def _check_folder_is_shared(self) -> None:
        """Refuse now, not at the first save, when another node cannot see rank 0's folder."""
        if self._world.local_size == self._world.mesh.size:
            return

        def leave_mark() -> str:
            self._folder.mkdir(parents=True, exist_ok=True)
            mark = self._folder / f"{UNFINISHED}{uuid.uuid4().hex}"
            mark.touch()
            return mark.name

        seen = self._on_all((self._folder / self._on_rank_0(leave_mark)).exists)
        if not all(seen):
            raise RefusedError(
                f"Rank {seen.index(False)} does not see the files that rank 0 writes to the run folder. "
                "On several nodes, hydra.run.dir must be on a file system that all of them share."
            )

    def _on_rank_0(self, work: Callable[[], T]) -> T:
        results: list[Any] = self._on_all(work if self._world.rank == 0 else lambda: None)
        return results[0]

    def _on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. A refusal on any rank is raised on all."""
        outcome: tuple[T | None, Exception | None]
        try:
            outcome = work(), None
        except RefusedError as error:
            outcome = None, error
        except OSError as error:
            outcome = None, RunError(f"Could not prepare the run folder {self._run_dir}: {error}.")
        outcomes: list[Any] = [None] * self._world.mesh.size
        dist.all_gather_object(outcomes, outcome, group=self._group)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

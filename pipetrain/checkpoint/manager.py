"""A run's checkpoints: finding the one to resume from, and saving new ones in the background."""

import json
import threading
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pipetrain.checkpoint import best, resume, retention
from pipetrain.checkpoint.data_file import Staging
from pipetrain.checkpoint.index import DamagedError, Index, Progress, Run, verify_size
from pipetrain.checkpoint.place import Place
from pipetrain.checkpoint.ranks import Ranks
from pipetrain.checkpoint.reader import Checkpoint, open_numbered
from pipetrain.checkpoint.writer import Save, amend
from pipetrain.config.schema import CheckpointConfig
from pipetrain.distributed.world import World
from pipetrain.ir.shard import Shards
from pipetrain.utils import run_folder
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.run_folder import CHECKPOINTS, MODEL, notice


class Checkpoints:
    """Every rank makes one. It calls `find`, then `adopt` once nothing can refuse the run, and then any `save`."""

    def __init__(self, config: CheckpointConfig, world: World, settings: dict[str, Any]) -> None:
        self._config, self._world, self.settings = config, world, settings
        self._run_dir = Path(world.run_dir)
        self._folder = self._run_dir / CHECKPOINTS
        self.ranks = Ranks(world)
        self._place = Place(self._run_dir) if world.rank == 0 else None
        self.named: Path | None = None  # the user's path, if the run starts from it and not from the folder's newest
        self._found: Checkpoint | None = None
        self._best: Checkpoint | None = None  # of the run up to `_found`
        self._damaged: dict[Path, str] = {}
        self._run = Run(uuid.uuid4().hex, self._config.keep)
        self._staging = Staging()
        self._thread: threading.Thread | None = None
        self._is_waiting = False
        self._failure: BaseException | None = None
        self._newest: Path | None = None

    def find(self) -> Checkpoint | None:
        """The verified checkpoint to resume from, or None to start afresh. Collective. It changes nothing."""
        self._world.activity = "looking for a checkpoint"
        self._check_folder_is_shared()
        choose = partial(resume.choose, self._run_dir, self._config.resume, restarted=self._world.restarts > 0)
        paths, self.named = self.ranks.on_first(choose, resume.Choice)
        for path in paths:
            if not (fault := self._damage(path, Checkpoint if path == self.named else open_numbered)):
                self._found = Checkpoint(path, self._posting("loading a checkpoint"))
                return self._found
            self._damaged[path] = fault
        if self._damaged:
            raise RefusedError(
                "\n".join(self._damaged.values()) + "\nThere is no usable checkpoint to resume from, and nothing was "
                "changed. Restore one, or start afresh in another folder with hydra.run.dir."
            )
        if self.ranks.on_first(self._has_model):
            raise RefusedError(
                f"The run folder {self._run_dir} holds a finished {MODEL}/ but no checkpoint to resume from, and "
                "starting again would replace it. Move it away, or choose another folder with hydra.run.dir."
            )
        return None

    def find_best(self) -> bool:
        """Whether the best step that `find`'s checkpoint records is there and whole. If so, `adopt` takes it over.

        Collective. It changes nothing.
        """
        if found := self._found:
            for path in self.ranks.on_first(partial(best.places, self._folder, found), list[Path]):
                if path == found.path or not self._damage(path, Checkpoint):
                    self._best = Checkpoint(path, self._posting("copying the best checkpoint"))
                    return True
        return False

    def adopt(self) -> None:
        """Make the folder ready to go on from what `find` found. Collective."""
        dist.barrier(self.ranks.group)  # every rank has read the checkpoint, which may be about to move
        self.confirm_place()
        self._run, self._newest = self.ranks.on_first(self._adopt, tuple[Run, Path | None])
        self._newest = self.ranks.on_first(self._adopt_best, Path | None)

    def save(self, step: int, shards: Shards, state: dict[str, Any], *, wait: bool = False) -> None:
        """Copy the shards, and write them in the background. Collective; `state` is rank 0's.

        With `wait` it writes at once from live memory, and needs no room for a copy. A step is saved only once.
        If the run folder has been moved, the step is saved where it is now, and the run ends.
        """
        self.wait()
        self._world.activity = "saving a checkpoint"
        path = self.path_of(step)
        while not self._has_moved():
            if path == self._newest:
                return
            self._start(path, step, shards, state, wait=wait)
            if not wait:
                return
        refuge = self.ranks.on_first(lambda: self._place.refuge() if self._place else Path(), Path)
        rescued = refuge / CHECKPOINTS / path.name
        if path != self._newest or not self.ranks.on_first(rescued.exists):
            self._start(rescued, step, shards, state, wait=True)
        raise self._moved_error(refuge)

    def amend(self, values: dict[str, Any]) -> None:
        """Change values in the state of the step that was saved last. Collective."""
        self.wait()
        self.confirm_place()
        if path := self._newest:
            self.ranks.on_first(partial(amend, path, values, self._run, self._posting("saving a checkpoint")))

    def poll(self) -> None:
        """Raise if the background save has failed. Free enough to call at every step."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def wait(self) -> None:
        """Return once the last save is whole and visible."""
        if self._thread is not None:
            self._is_waiting = True
            self._world.activity = "waiting for a checkpoint to be written"
            self._thread.join()
            self._thread, self._is_waiting = None, False
        self.poll()

    def newest(self) -> Checkpoint | None:
        """The checkpoint that this run saved last, or else resumed from."""
        self.wait()
        return None if self._newest is None else Checkpoint(self._newest, self._posting("reading a checkpoint"))

    def verified(self, step: int) -> Checkpoint:
        """One of this folder's, read by this rank alone."""
        checkpoint = Checkpoint(self.path_of(step), self._posting("reading a checkpoint"))
        if self.path_of(step) != self._newest:
            checkpoint.verify()
        return checkpoint

    def path_of(self, step: int) -> Path:
        return self._folder / f"step_{step}"

    def confirm_place(self) -> None:
        """End the run on rank 0, which has nothing unsaved, if its folder has been moved."""
        if self._place and self._place.has_moved():
            raise self._moved_error(self._place.new_path())

    def _start(self, path: Path, step: int, shards: Shards, state: dict[str, Any], *, wait: bool) -> None:
        state = json.loads(json.dumps(state))  # a copy: the caller goes on changing its own
        save = Save(path, self._world.rank, shards, Index(step, state, self.settings, {}, {}, self._run))
        tensors = [shard.data.detach() for _, shard in shards]
        blocks = self._staging.stream(tensors) if wait else self._staging.snapshot(tensors)

        def progress() -> None:
            if wait or self._is_waiting:  # otherwise the rank's activity is its training job
                self._world.activity = "saving a checkpoint"

        def write() -> None:
            try:
                try:
                    save.run(blocks, self.ranks.group, progress)
                    self._newest = path
                except RunError:  # on every rank. If a move caused it, the next save follows the folder.
                    if path.parent != self._folder or not self._has_moved():
                        raise
            except BaseException as error:
                self._failure = error

        if wait:
            write()
            self.poll()
        else:  # a daemon, so that a failing rank exits at once: a half-written save is harmless
            self._thread = threading.Thread(target=write, name="checkpoint", daemon=True)
            self._thread.start()

    def _has_moved(self) -> bool:
        return self.ranks.on_first(lambda: self._place is not None and self._place.has_moved())

    def _moved_error(self, place: Path | None) -> RunError:
        advice = f"Its work is saved in {place}: go on with hydra.run.dir={place}" if place else "It was not found"
        return RunError(f"The run stopped, because its folder {self._run_dir} was moved or replaced. {advice}.")

    def _posting(self, activity: str) -> Progress:
        return partial(setattr, self._world, "activity", activity)

    def _has_model(self) -> bool:
        return self._run_dir / MODEL in run_folder.results(self._run_dir)

    def _damage(self, path: Path, opened: Callable[[Path], Checkpoint]) -> str | None:
        """Rank 0 first makes sure that every file is there, so that no other looks up a name in vain."""

        def look() -> None:
            for name, expected in opened(path).index.files.items():
                verify_size(path / name, expected)

        def verify() -> None:
            Checkpoint(path, self._posting("verifying a checkpoint")).verify(self._world.rank, self._world.mesh.size())

        def fault_of(work: Progress) -> str | None:
            try:
                work()
            except DamagedError as error:
                return str(error)
            return None

        fault = self.ranks.on_first(partial(fault_of, look))
        return fault or next(filter(None, self.ranks.on_all(partial(fault_of, verify))), None)

    def _adopt(self) -> tuple[Run, Path | None]:
        run_dir, found, progress = self._run_dir, self._found, self._posting("preparing the run folder")
        for leftover in self._folder.glob(retention.UNFINISHED + "*"):
            retention.remove(leftover, progress)
        for path in run_folder.foreign_files(run_dir):
            run_folder.set_aside(path, run_dir, "is not as pipetrain wrote it")
        run = self._run._replace(config=run_folder.config_digest(run_dir))
        if found is None:
            return run, None
        for path, fault in self._damaged.items():
            if path.parent.resolve() == self._folder.resolve():
                fault += f" Moved it to {path.rename(run_folder.place_aside(run_dir, f'{path.name}_damaged'))}."
            notice(f"{fault} Using the previous checkpoint instead.")
        own = not self.named or resume.is_own(run_dir, found, progress)
        origin = set(found.index.run.origin if own else ())
        if named := run_folder.resume_path(self._config.resume):
            origin |= resume.origin(named, found.index if self.named else None)
            if not self.named:
                notice("This folder's run began from the path in checkpoint.resume, and has its own checkpoints now.")
        if own:
            run = run._replace(id=found.index.run.id or run.id)
            retention.spare_earlier(self._folder, self._config.keep)
        if self.named:
            retention.mark_kept(found.path)
            resume.clear_way(run_dir, found, self._best, own=own)
        notice(f"Resuming after step {found.step}, from {found.path}.")
        if self._has_model():
            notice(f"{run_dir / MODEL} will be replaced when this run ends.")
        return run._replace(origin=tuple(sorted(origin))), self.path_of(found.step) if own else found.path

    def _adopt_best(self) -> Path | None:
        """Returns the newest checkpoint's path, which changes if that is the best and is copied into this folder."""
        progress = self._posting("preparing the run folder")
        if self._best:
            best.bring(self._folder, self._best, self._run, progress)
        if self._config.best or (self._found and self._found.index.best_step):
            best.start(self._folder, self._best.step if self._best else None, progress)
        else:
            best.remove_dangling(self._folder)
        is_newest = self._best and self._found and self._best.step == self._found.step
        return self.path_of(self._best.step) if self._best and is_newest else self._newest

    def _check_folder_is_shared(self) -> None:
        """Refuse now, not at the first save, when another node cannot see rank 0's folder."""
        if self._world.local_size == self._world.mesh.size():
            return

        def leave_mark() -> Path:
            self._folder.mkdir(exist_ok=True)
            mark = self._folder / f"{retention.UNFINISHED}{uuid.uuid4().hex}"
            mark.touch()
            return mark

        mark = self.ranks.on_first(leave_mark, Path)
        seen = self.ranks.on_all(mark.exists)
        self.ranks.on_first(mark.unlink)
        if not all(seen):
            raise RefusedError(
                f"Rank {seen.index(False)} does not see the files that rank 0 writes to the run folder. "
                "On several nodes, hydra.run.dir must be on a file system that all of them share."
            )

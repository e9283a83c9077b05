"""What a resume must check and tell: a different model, changed settings, and work that is in the way."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipetrain import run_folder
from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.config.record import changed_settings
from pipetrain.errors import RefusedError
from pipetrain.run_folder import CHECKPOINTS, METRICS, MODEL, notice

SHOWN_DIFFERENCES = 8


def check_model(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], settings: Mapping[str, Any]) -> None:
    saved = {name: tensor.shape for name, tensor in checkpoint.model_tensors().items()}
    differences = [
        f"{name}: {saved.get(name, 'absent')} in the checkpoint, {tuple(shapes[name]) if name in shapes else 'absent'} "
        "in the model"
        for name in {**saved, **shapes}
        if name not in shapes or saved.get(name) != tuple(shapes[name])
    ]
    if not differences:
        return
    lines = differences[:SHOWN_DIFFERENCES]
    if len(differences) > len(lines):
        lines.append(f"and {len(differences) - len(lines)} more tensors")
    changes = changed_settings(checkpoint.index.settings, settings)
    lines += [change for change in changes if change.startswith(("model.", "data."))]
    raise RefusedError(
        f"The checkpoint {checkpoint.path} is of a different model:\n  " + "\n  ".join(lines) + "\n"
        "Resume with the model that wrote it, or start afresh in another folder with hydra.run.dir."
    )


def clear_way(run_dir: Path, start: Checkpoint) -> None:
    """Set aside the folder's results that do not lead up to `start`, a checkpoint that the user named."""
    twin = run_dir / CHECKPOINTS / f"step_{start.step}"
    own = _same(twin, start)
    in_the_way = run_folder.results(run_dir)
    if own:
        later = [path for path in in_the_way if path.parent == twin.parent and run_folder.step_of(path) > start.step]
        in_the_way = later + [path for path in in_the_way if later and path.name == MODEL]
    if not in_the_way:
        return
    aside = run_folder.place_aside(run_dir, f"before_resuming_step_{start.step}")
    (aside / CHECKPOINTS).mkdir(parents=True)
    source = start.path.resolve()
    for path in sorted(in_the_way, key=lambda path: path.name not in (METRICS, MODEL)):
        was_source = path.resolve() == source
        moved = path.rename(aside / path.relative_to(run_dir))
        if was_source:
            start.path = moved
    names = ", ".join(str(path.relative_to(run_dir)) for path in in_the_way)
    notice(f"The run folder holds {'later' if own else 'other'} work. Moved {names} to {aside}.")


def _same(path: Path, checkpoint: Checkpoint) -> bool:
    """Whether `path` is the checkpoint or an undamaged copy of it."""
    if path.resolve() == checkpoint.path.resolve():
        return True
    try:
        copy = Checkpoint(path)
        if (copy.step, copy.index.files) != (checkpoint.step, checkpoint.index.files):
            return False
        copy.verify()
    except RefusedError:
        return False
    return True

"""`pipetrain export CHECKPOINT OUT`."""

from pathlib import Path

from pipetrain.utils.errors import RefusedError


def export_command(arguments: list[str]) -> None:
    if len(arguments) != 2:
        raise RefusedError("export takes two paths: pipetrain export RUN/checkpoints/step_N OUT")
    from pipetrain.checkpoint.export import export

    export(*map(Path, arguments))

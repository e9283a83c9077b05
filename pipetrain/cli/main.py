"""The command line: reading it, and turning each outcome into an exit status.

Each command imports what it needs when it runs: `--help` needs almost nothing, and none needs torch before ranks start.
"""

import io
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipetrain import __version__
from pipetrain.utils import bundled
from pipetrain.utils.errors import Interrupted, RefusedError, RunError, disk_problem, suggest

_COMMANDS = ("train", "plan", "check", "simulate", "export")
_OPTIONS = ("--help", "--version", "--multirun", "--cfg")
_HELP = """\
pipetrain: pipeline-parallel training of unedited PyTorch models

Commands:
  pipetrain [OVERRIDES]            train; with no recipe and no model, the quickstart
  pipetrain -m OVERRIDES           sweep: a job for each combination of KEY=a,b,c
  pipetrain plan [OVERRIDES]       show stages and job order, for a mesh of any size
  pipetrain check [OVERRIDES]      compare a few steps with plain PyTorch
  pipetrain simulate [OVERRIDES]   a schedule from given job times, with no model
  pipetrain export CHECKPOINT OUT  a checkpoint as a model folder, or as one .safetensors file

Options:
  --cfg [job|hydra|all]  print every setting, as a recipe, and exit
  -h, --help, --version

Overrides:
  KEY=VALUE  GROUP=OPTION  +NEW_ARGUMENT=VALUE  ~KEY  recipe=NAME|FILE  hydra.run.dir=DIR

Recipes:
{recipes}

Groups:
{groups}

Examples:
  pipetrain mesh.pp=2 pipeline.schedule=zb_v amp=bf16
  pipetrain model.name=distilbert/distilgpt2 data.path=my_text.txt train.steps=100
  pipetrain recipe=my_recipe.yaml hydra.run.dir=runs/first
  pipetrain plan recipe=my_recipe.yaml mesh.pp=8 mesh.dp=4
  pipetrain -m optim.lr=1e-3,3e-3 mesh.pp=1,2

Exit status: 0 done, 1 failed while running, 2 refused, 128 + the signal when interrupted."""


@dataclass
class _Request:
    command: str = "train"
    arguments: list[str] = field(default_factory=list)
    sweep: bool = False
    show: str | None = None


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path with an accent must not end a run on an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except (RefusedError, RunError) as error:
        from pipetrain.utils.tracebacks import message_of

        print(f"Error: {message_of(error)}", file=sys.stderr)
        return 2 if isinstance(error, RefusedError) else 1
    except (Interrupted, KeyboardInterrupt) as error:
        from pipetrain.utils.streams import outlive_reader

        outlive_reader(sys.__stderr__)
        number = error.signal if isinstance(error, Interrupted) else signal.SIGINT
        print(f"Stopped by {signal.Signals(number).name}.", file=sys.stderr)
        return 128 + number
    except BrokenPipeError:  # as in `pipetrain plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if not (problem := disk_problem(error)):
            raise
        print(f"Error: {problem}", file=sys.stderr)
        return 1


def _run(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv) or argv == ["help"]:
        print(_help())
        return 0
    if "--version" in argv:
        print(f"pipetrain {__version__}")
        return 0
    request = _parse(argv)
    if request.command != "export":
        return _run_configured(request)
    if len(request.arguments) != 2 or request.show:
        raise RefusedError("export takes two paths: pipetrain export RUN/checkpoints/step_N OUT")
    from pipetrain.checkpoint.export import export

    export(*(Path(argument).expanduser() for argument in request.arguments))
    return 0


def _run_configured(request: _Request) -> int:
    from pipetrain.cli import commands
    from pipetrain.config.composed import Composed, HydraSetup
    from pipetrain.config.load import load
    from pipetrain.distributed.devices import refuse_spare_tasks
    from pipetrain.utils.redaction import concealing

    setup = HydraSetup(request.arguments)
    one_run = request.command in ("train", "check") and "launch.nodes=1" not in request.arguments
    if request.command == "train" and (request.sweep or setup.asks_for_sweep) and not request.show:
        from pipetrain.cli.sweep.sweeper import sweep

        if one_run:
            refuse_spare_tasks(nodes=1)
        return sweep(setup)
    loaded = load(request.arguments)
    composed = Composed.of(loaded.config, setup)
    if request.show:
        if isinstance(sys.stdout, io.TextIOWrapper):  # it is a recipe, where an escaped accent would be other text
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        print(composed.text(request.show), end="")
        return 0
    if one_run:
        refuse_spare_tasks(loaded.config.launch.nodes)
    os.environ.update(composed.environment)
    with concealing(composed.hidden):
        for note in loaded.notes:
            commands.tell_once(loaded.config, note)
        return commands.run(request.command, composed)


def _parse(argv: list[str]) -> _Request:
    request = _Request()
    while argv:
        argument = argv.pop(0)
        name, _, value = argument.partition("=")
        if argument in ("-m", "--multirun"):
            request.sweep = True
        elif name in ("--cfg", "-c"):
            request.show = value or (argv.pop(0) if argv and argv[0] in ("job", "hydra", "all") else "job")
            if request.show not in ("job", "hydra", "all"):
                raise RefusedError(f"--cfg takes job, hydra or all, not {request.show!r}.")
        elif name in ("--local_rank", "--local-rank"):  # from DeepSpeed's launcher, which also sets LOCAL_RANK
            del argv[: 0 if value else 1]
        elif argument == "--resolve":  # Hydra's flag; --cfg always resolves
            continue
        elif argument.startswith("-"):
            raise RefusedError(
                f"There is no option {name}.{suggest(name, _OPTIONS)} Settings have no dashes, as in train.steps=100."
            )
        else:
            request.arguments.append(argument)
    first = request.arguments[0] if request.arguments else ""
    if first in _COMMANDS:
        request.command = request.arguments.pop(0)
    elif first.isidentifier():
        nearest = suggest(first, [*_COMMANDS, *(f"recipe={name}" for name in bundled.recipes() if name == first)])
        raise RefusedError(f"There is no command '{first}'.{nearest} See pipetrain --help.")
    if request.sweep and request.command != "train":
        raise RefusedError(f"-m sweeps training runs. Run `pipetrain {request.command}` once for each setting.")
    return request


def _help() -> str:
    recipes = []
    for name, path in bundled.recipes().items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        recipes.append(f"  {name:<20} {first_line[1:].strip() if first_line.startswith('#') else ''}".rstrip())
    groups = [f"  {group + '=':<13} {', '.join(options)}" for group, options in bundled.groups().items()]
    return _HELP.format(recipes="\n".join(recipes), groups="\n".join(groups))

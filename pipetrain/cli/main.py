"""The command line: reading it, and turning each outcome into an exit status.

Each command imports what it needs when it runs: `--help` needs almost nothing, and none needs torch before ranks start.
"""

import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from pipetrain import __version__
from pipetrain.config.other_trainers import advice_for
from pipetrain.utils import bundled
from pipetrain.utils.errors import Interrupted, RefusedError, RunError, disk_problem, suggest

_COMMANDS = ("train", "plan", "check", "data", "simulate", "eval", "predict", "export", "runs")
_OPTIONS = ("--help", "--version", "--multirun", "--cfg", "--config-dir", "--info", "--resolve", "--package")
_BARE = {"--cfg": "job", "-c": "job", "--info": "all", "-i": "all"}  # what these flags mean with no value
_HELP = """\
pipetrain: pipeline-parallel training of unedited PyTorch models

Commands:
  pipetrain [OVERRIDES]            train; with no recipe and no model, hydra.run.dir's run or the quickstart
  pipetrain plan [OVERRIDES]       show stages and job order, for a mesh of any size
  pipetrain check [OVERRIDES]      compare a few steps with plain PyTorch
  pipetrain data [OVERRIDES]       show what will be trained on, with the counted tokens marked
  pipetrain simulate [OVERRIDES]   a schedule from given job times, with no model
  pipetrain eval [OVERRIDES]       evaluate only, on any mesh; writes eval.json
  pipetrain predict [OVERRIDES]    the model's output for each evaluation sample; writes predictions.jsonl
  pipetrain export CHECKPOINT OUT  a checkpoint as a model folder or one .safetensors file; takes export.KEY=VALUE
  pipetrain runs FOLDER...         runs side by side: a table, best first, and their curves in one picture

Options:
  -m                     sweep: run the command for each combination of KEY=a,b,c
  --config-dir DIR       a folder of your own groups, options and experiments
  --cfg [job|hydra|all]  print every setting, as a recipe, and exit; also with --resolve and --package KEY
  --info [defaults|...]  show how Hydra composed the config
  -h, --help, --hydra-help, --version
  Tab completion:        eval "$(pipetrain -sc install=bash)"

Overrides:
  KEY=VALUE  GROUP=OPTION  +NEW_ARGUMENT=VALUE  ~KEY  recipe=NAME|FILE  +experiment=NAME  hydra.run.dir=DIR

Recipes:
{recipes}

Groups:
{groups}

Examples:
  pipetrain mesh.pp=2 pipeline.schedule=zb_v amp=bf16
  pipetrain model.name=distilbert/distilgpt2 data.path=my_text.txt train.steps=100
  pipetrain recipe=my_recipe.yaml hydra.run.dir=runs/first
  pipetrain hydra.run.dir=runs/first train.steps=2000
  pipetrain plan recipe=my_recipe.yaml mesh.pp=8 mesh.dp=4
  pipetrain -m optim.lr=1e-3,3e-3 mesh.pp=1,2

Exit status: 0 done, 1 failed while running, 2 refused, 128 + the signal when interrupted."""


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
    flags = _parse(argv)
    if flags.command == "data" and flags.multirun:
        raise RefusedError("data shows one job's samples, and takes no -m. Run it for each value.")
    if flags.command == "runs":
        if flags.cfg or flags.multirun:
            raise RefusedError("runs takes folders, but neither -m nor --cfg.")
        from pipetrain.cli.runs.comparison import runs_command

        runs_command(flags.overrides)
        return 0
    if flags.command != "export":
        from pipetrain.cli.dispatch import complete, dispatch

        return complete(flags, _COMMANDS) if flags.shell_completion else dispatch(flags)
    if flags.cfg or flags.multirun:
        raise RefusedError("export takes two paths and any export.KEY=VALUE, but neither -m nor --cfg.")
    from pipetrain.cli.export import export_command
    from pipetrain.report.phase_view import PhaseView

    with PhaseView().showing():
        export_command(flags.overrides)
    return 0


def _parse(argv: list[str]) -> Namespace:
    """Hydra's own flags, and `command`."""
    from pipetrain.utils.hydra_private import get_args_parser

    def refuse(message: str) -> NoReturn:
        raise RefusedError(f"{message}. See pipetrain --help.")

    parser = get_args_parser()
    parser.error = refuse  # type: ignore[method-assign]
    parser.add_argument("--local_rank", "--local-rank")  # from DeepSpeed's launcher, which also sets LOCAL_RANK
    words = []
    for word, following in zip(argv, [*argv[1:], "="]):
        is_bare = word in _BARE and ("=" in following or following[:1] in "-~" or following in _COMMANDS)
        words += [word, _BARE[word]] if is_bare else [word]
    flags, unknown = parser.parse_known_intermixed_args(words)
    if options := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        advice = advice_for(options[0]) or suggest(options[0], _OPTIONS).strip()
        raise RefusedError(f"There is no option {options[0]}. {advice} Settings have no dashes, as in train.steps=100.")
    if flags.experimental_rerun:
        raise RefusedError("--experimental-rerun is not supported. Use recipe=RUN/.hydra/config.yaml.")
    first = flags.overrides[0] if flags.overrides else ""
    flags.command = flags.overrides.pop(0) if first in _COMMANDS else "train"
    if first.isidentifier() and first not in _COMMANDS:
        nearest = suggest(first, [*_COMMANDS, *(f"recipe={name}" for name in bundled.recipes() if name == first)])
        raise RefusedError(f"There is no command '{first}'.{nearest} See pipetrain --help.")
    return flags


def _help() -> str:
    recipes = []
    for name, path in bundled.recipes().items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        recipes.append(f"  {name:<20} {first_line[1:].strip() if first_line.startswith('#') else ''}".rstrip())
    groups = [f"  {group + '=':<13} {', '.join(options)}" for group, options in bundled.groups().items()]
    return _HELP.format(recipes="\n".join(recipes), groups="\n".join(groups))

"""What Hydra's flags ask for: a run, a sweep, a look at the config, or shell completion."""

import io
import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import chdir, suppress

from hydra.types import RunMode

from pipetrain.cli import commands, recorded_run
from pipetrain.cli.job import as_text, validated
from pipetrain.config.composer import Composer, refusing_hydra_errors
from pipetrain.config.overrides import Override
from pipetrain.config.repository import PRIMARY
from pipetrain.distributed.devices import owns_run_folder, refuse_spare_tasks
from pipetrain.launch import fork_server
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.hydra_private import Hydra, get_args_parser


def dispatch(flags: Namespace) -> int:
    """Returns the exit status."""
    composer, arguments = Composer(flags.config_dir or flags.config_path), flags.overrides
    if flags.config_name:  # a primary config of the user's own is a recipe
        arguments.insert(0, str(Override.literal("recipe", os.path.join(composer.config_dir or "", flags.config_name))))
    recorded = recorded_run.find(flags.command, composer, arguments, is_sweep=flags.multirun)
    if recorded is None:
        return _dispatch(flags, composer, arguments)
    composer.recorded = recorded.settings
    with chdir(recorded.directory):
        return _dispatch(flags, composer, recorded.arguments, recorded.note)


def _dispatch(flags: Namespace, composer: Composer, arguments: list[str], *notes: str) -> int:
    if flags.hydra_help or flags.info:
        with refusing_hydra_errors():
            if flags.info:
                Hydra(PRIMARY, composer).show_info(flags.info, PRIMARY, arguments)
            else:
                Hydra(PRIMARY, composer).hydra_help(PRIMARY, get_args_parser(), flags)
        return 0
    if flags.cfg:
        composition = composer.compose(arguments)
        config = validated(composition)
        composition.resolve_run_dir()
        if isinstance(sys.stdout, io.TextIOWrapper):  # it is a recipe, where an escaped accent would be other text
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        print(as_text(config, composition, flags), end="")
        return 0
    return _run(flags, composer, arguments, notes)


def _run(flags: Namespace, composer: Composer, arguments: list[str], notes: Sequence[str]) -> int:
    may_sweep = flags.multirun or any(Override.parse(item).is_sweep() for item in arguments)
    composition = composer.compose(arguments, may_sweep)
    starts_ranks = flags.command not in ("plan", "data", "simulate") and "launch.nodes=1" not in arguments
    if flags.multirun or (flags.command == "train" and composition.config.hydra.mode == RunMode.MULTIRUN):
        from pipetrain.cli.sweep.sweeper import Sweep

        if starts_ranks:
            refuse_spare_tasks(nodes=1)
        return Sweep(flags.command, composer.config_dir, arguments, composition).run()
    if may_sweep:  # which says how to ask for one
        composition = composer.compose(arguments)
    if starts_ranks and not composition.config.hydra.job.env_set:
        with fork_server.borrow():  # its interpreter starts up while the config is checked
            pass
    config = validated(composition)
    if starts_ranks:
        refuse_spare_tasks(config.launch.nodes)
    has_new_folder = flags.command != "data" and not composition.sets("hydra.run.dir")
    if composition.uses_run_dir and has_new_folder and owns_run_folder(config):
        # The folder gets a number if another run starts in the same second, and the config must name the right one.
        folder = commands.new_folder(composition.run_dir, reuse=False)
        composition = composer.compose([*arguments, str(Override.literal("hydra.run.dir", str(folder)))])
        config = validated(composition)
    with composition.resolve_run_dir().resolving():  # first, as the job's own variables do not name its folder
        os.environ.update(composition.config.hydra.job.env_set.items())
    composition.notes[:0] = notes
    return commands.run(flags.command, config, composition)


def complete(flags: Namespace, command_names: Sequence[str]) -> int:
    """Hydra's completion knows no commands, and overlooks a `--config-dir` in the line that is being completed."""
    if not any(item.startswith("query=") for item in flags.overrides):
        try:
            Hydra(PRIMARY, Composer()).shell_completion(PRIMARY, flags.overrides)
        except ValueError:
            raise RefusedError("-sc takes install=SHELL or uninstall=SHELL, for bash, zsh or fish.") from None
        return 0
    program, _, line = os.environ.get("COMP_LINE", "").partition(" ")
    if " " not in line:
        print(*(f"{name}\n" for name in command_names if name.startswith(line)), sep="", end="")
    folder = re.search(r"(?:--config-dir|-cd)[ =](\S+) ", line)
    line = re.sub(rf"(?<!\S)({'|'.join(command_names)}) ", "", line.replace(folder[0], "") if folder else line)
    os.environ["COMP_LINE"] = f"{program} {line}"
    with suppress(Exception):  # the line is still being typed, so its slips are no errors yet
        Hydra(PRIMARY, Composer(folder[1] if folder else None)).shell_completion(PRIMARY, flags.overrides)
    return 0

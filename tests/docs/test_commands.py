"""Every command and recipe in the manual composes, and the commands that need no ranks and no download run."""

import json
import re
import shlex
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

import pipetrain
from pipetrain.cli.export import export_settings
from pipetrain.cli.main import main
from tests.docs.manual import ROOT, blocks, code_spans, each_page, pipetrain_arguments, shell_lines, write_files

PLACEHOLDER = re.compile(r"\.\.\.|\[?[A-Z]+\]?|.*=[A-Z|]+")
LARGEST_PLANNED_WIDTH = 256


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


def shown_commands(text):
    lines = (pipetrain_arguments(words) for block in blocks(text) for words in shell_lines(block))
    return [tuple(arguments) for arguments in lines if arguments is not None]


def mentioned_commands(text):
    """Those inside sentences and tables, without their placeholders."""
    spans = [
        span for span in code_spans(text) if span.startswith(("pipetrain ", "./launch.sh ", "python -m pipetrain"))
    ]
    return [tuple(pipetrain_arguments(shlex.split(span))) for span in spans]


def single_runs(arguments):
    """Command lines that between them have every value of a sweep, and both ends of an interval."""
    if "-m" not in arguments:
        return [arguments]
    choices = []
    for word in arguments:
        if "=" in word and (override := OverridesParser.create().parse_override(word)).is_sweep_override():
            sweep = override.value()
            values = [sweep.start, sweep.end] if override.is_interval_sweep() else override.sweep_string_iterator()
            choices.append([f"{word.partition('=')[0]}={value}" for value in values])
        elif word != "-m":
            choices.append([word])
    count = max(map(len, choices), default=1)
    return [tuple(words[number % len(words)] for words in choices) for number in range(count)]


def make_up_inputs(text, monkeypatch):
    """The files and variables that a page supposes its reader to have."""
    write_files(text, Path())
    for name in re.findall(r"oc\.env:(\w+)", text):
        monkeypatch.setenv(name, "0.001")
    for names in re.findall(r"recipe=([\w,./-]+\.yaml)", text):
        for path in map(Path, names.split(",")):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("model: {_target_: my_task.build_model}\ndata: {train: {_target_: my_task.rows}}\n")
    for name in re.findall(r"deepspeed\.config=(\w+\.json)", text):
        Path(name).write_text(json.dumps({"optimizer": {"type": "AdamW"}}))


def is_accepted(arguments):
    match arguments:
        case ("test", *options):
            return all((ROOT / option).exists() for option in options if option.startswith("tests"))
        case ("runs", *folders):
            return not any("=" in folder for folder in folders)
        case ("export", *words):
            export_settings([word for word in words[2:] if "=" in word and "KEY" not in word])
            return len(words) != 1
    words = tuple(word for word in arguments if not PLACEHOLDER.fullmatch(word))
    only_prints = {"--cfg", "--help", "--info", "--version", "-sc"} & set(words)
    return all(main([*run] if only_prints else [*run, "--cfg", "job"]) == 0 for run in single_runs(words))


def refused_commands(text):
    commands = dict.fromkeys([*shown_commands(text), *mentioned_commands(text)])
    return [shlex.join(words) for words in commands if not is_accepted(words)]


def load_recipes(text):
    for number, block in enumerate(blocks(text)):
        if block.language == "yaml":
            Path(f"block_{number}.yaml").write_text(block.text)
            pipetrain.load_config([f"recipe=block_{number}.yaml"])


def runs_quickly(command, *overrides):
    if command != "plan" or any(word.startswith("-") for word in overrides):
        return command == "simulate"
    model = pipetrain.load_config(list(overrides)).model
    return not model.name and not model.target and model.config.get("hidden_size", 0) <= LARGEST_PLANNED_WIDTH


@each_page
def test_commands_and_recipes_compose(page, monkeypatch):
    text = page.read_text().partition("## Extending pipetrain")[0]  # which needs test_contributing.py's copy
    make_up_inputs(text, monkeypatch)
    assert refused_commands(text) == []
    load_recipes(text)
    for number, words in enumerate(shown_commands(text)):
        if words and runs_quickly(*words):
            assert main([*words, f"hydra.run.dir=plan_{number}"]) == 0, words
            assert json.loads(Path(f"plan_{number}/plan.json").read_text())["jobs"], words


@pytest.mark.parametrize(
    "command",
    [
        "pipetrain train.step=3",
        "pipetrain plna",
        "pipetrain export only_one",
        "pipetrain -m mesh.zero=1,7",
        "./launch.sh plan mesh.pp=2 \\\n    amp=none",
        "./launch.sh test tests/none",
        "torchrun --nnodes 1 -m pipetrain recipe=none",
    ],
)
def test_a_wrong_command_is_found(command):
    assert len(refused_commands(f"```bash\npipetrain train.steps=3  # fine\n{command}\n```")) == 1


def test_a_wrong_mention_or_recipe_is_found():
    assert refused_commands("Run `pipetrain plan ARGS`, then `pipetrain chekc`.") == ["chekc"]
    with pytest.raises(pipetrain.RefusedError, match=r"train\.step"):
        load_recipes("```yaml\ntrain: {step: 3}\n```")

"""Every key, link, picture, path and extra that the manual names exists."""

import ast
import dataclasses
import inspect
import re
import tomllib
import typing

import pytest
import torch
from hydra.conf import HydraConf

from pipetrain.config.schema import Config
from tests.docs.manual import PAGES, ROOT, blocks, code_spans, each_page, prose

SECTIONS = typing.get_type_hints(Config) | {"hydra": HydraConf}
OPTIMIZER_KEYS = {name for each in (torch.optim.AdamW, torch.optim.SGD) for name in inspect.signature(each).parameters}

# These look like keys, but are files, modules of a model, Python calls, or keys of other trainers.
NOT_KEYS = re.compile(
    r".*\.(json|jsonl|md|py|safetensors|sh|yaml)"
    r"|model\.(embed_tokens|layers)\b.*"
    r"|pipeline\.(stages|activation_checkpoint_interval)|compile\.deepcompile|hydra\.main"
)


def is_key(key):
    section, *names = key.split(".")
    if section == "optim" and names[0] in OPTIMIZER_KEYS:
        return True
    kind = SECTIONS[section]
    for name in names:
        if not dataclasses.is_dataclass(kind):  # a mapping takes any key
            return any(typing.get_origin(each) is dict or each is typing.Any for each in (kind, *typing.get_args(kind)))
        fields = {
            "_target_" if field == "target" else field: each for field, each in typing.get_type_hints(kind).items()
        }
        if name not in fields:
            return False
        kind = fields[name]
    return True


def unknown_keys(text):
    """A key after `+` is an argument of the user's own, and one before `(` is a Python call."""
    code = [*code_spans(text), *(block.text for block in blocks(text) if block.language in ("bash", "yaml"))]
    keys = re.findall(rf"(?<![\w./*+-])(?:{'|'.join(SECTIONS)})(?:\.\w+)++(?!\()", "\n".join(code))
    return [key for key in keys if not NOT_KEYS.fullmatch(key) and not is_key(key)]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def link_targets(text):
    return [
        target for target in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]+`", "", prose(text))) if "://" not in target
    ]


def broken_links(text, page):
    def resolves(target):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        return path.exists() and (not anchor or anchor in anchors(path))

    return [target for target in link_targets(text) if not resolves(target)]


def missing_paths(text):
    """A path may be one that the page tells its reader to write, or have a placeholder in capitals."""
    code = [*code_spans(text), *(block.text for block in blocks(text) if block.language == "bash")]
    paths = re.findall(r"(?<![\w./~-])(?:pipetrain|tests|benchmarks|recipes|docs|\.ci)/[\w./*-]*", "\n".join(code))
    shown = {block.file for block in blocks(text)}
    return [path for path in paths if path not in shown and not any(ROOT.glob(re.sub(r"\b[A-Z]{4,}\b", "*", path)))]


def unknown_extras(text):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = ",".join(re.findall(r"pip install '[^'\[]*\[([^]]+)\]", text))
    return [name for name in named.split(",") if name and name not in extras]


@each_page
def test_what_a_page_names_exists(page):
    text = page.read_text()
    assert unknown_keys(text) == []
    assert broken_links(text, page) == []
    assert missing_paths(text) == []
    assert unknown_extras(text) == []


@each_page
def test_blocks_name_their_language_and_python_parses(page):
    for block in blocks(page.read_text()):
        assert block.language in ("bash", "json", "python", "text", "yaml", "yml"), block.text  # yml: not a recipe
        if block.language == "python":
            ast.parse(block.text)


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert set(others) <= {ROOT / target for target in link_targets(readme.read_text())}


@pytest.mark.parametrize("key", ["train.step", "model.lora.size", "optim.rate", "mesh.dp.size", "hydra.run.folder"])
def test_an_unknown_key_is_found(key):
    assert unknown_keys(f"Set `{key}=1` and `train.steps`.\n```bash\npipetrain {key}=1\n```") == [key, key]


def test_what_does_not_resolve_is_found():
    links = "[a](meshes.md#zero) [b](meshes.md#one) [c](mesh.md) ![d](images/none.png) [e](#none)"
    assert broken_links(links, ROOT / "docs/install.md") == ["meshes.md#one", "mesh.md", "images/none.png", "#none"]
    assert missing_paths("`pipetrain/cli/`, `pipetrain/cli/none.py`") == ["pipetrain/cli/none.py"]
    assert unknown_extras("pip install '.[lora,none]'") == ["none"]

"""Reads the manual: its pages, their code blocks, and the commands in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    @property
    def file(self):
        """A block whose first line is a comment such as `# my_task.py` shows that file."""
        named = re.match(r"# ([\w./-]+\.(?:py|yaml))\n", self.text)
        return named and named[1]


def blocks(text):
    return [Block(language, re.sub(f"(?m)^{indent}", "", body)) for indent, language, body in _FENCE.findall(text)]


def prose(text):
    return _FENCE.sub("", text)


def code_spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(text))]


def write_files(text, folder):
    """Saves the files that a page shows, as its reader would. One that exists is added to."""
    for block in blocks(text):
        if block.file:
            (folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / block.file, "a") as file:
                file.write(block.text)


def shell_lines(block):
    """The words of each command in a block."""
    lines = block.text.replace("\\\n", " ").splitlines() if block.language == "bash" else []
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def pipetrain_arguments(words):
    """What a shell command passes to pipetrain, whatever launches it. None if it runs something else."""
    for before, (index, word) in zip([None, *words], enumerate(words)):
        if word == "./launch.sh" or (word == "pipetrain" and before in (None, "srun", "-m", "--module")):
            return words[index + 1 :]
    return None

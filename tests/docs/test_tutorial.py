"""The tutorial from end to end, as it is written. A tiny model lies in a folder with the name of the one on the hub."""

import itertools
import json
import re
import runpy
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from pipetrain.cli.main import main
from pipetrain.data.tokenizers.tokenizer import Bytes
from tests.docs.manual import ROOT, blocks, shell_lines, write_files

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
STEPS = 10
# Every record is longer than 96 bytes, so all microbatches have one shape and are traced once.
OVERRIDES = [f"train.steps={STEPS}", "data.seq_len=96", "log.loggers=[{_target_: ctrl_c.Logger}]"]
CTRL_C = """
import os
import signal


class Logger:
    def log(self, step, values):
        if step == 6:  # which the resumed run is past
            os.kill(os.getpid(), signal.SIGINT)
"""


def save_stand_in(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, eos_token_id=Bytes.eos_id, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    Bytes().save(folder)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def run(program, *arguments):
    if program == "pipetrain":
        return main([*arguments, *OVERRIDES])
    if program == "python":
        runpy.run_path(*arguments)
        return 0
    return subprocess.run([program, *arguments], timeout=30).returncode


def openings(output):
    """The first words of each unindented line, without numbers and units, which depend on the model."""
    return {tuple(re.findall(r"[A-Za-z_]{3,}", line)[:2]) for line in output.splitlines() if re.match(r"[^\s\[]", line)}


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capfd):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_files(TUTORIAL, tmp_path)
    Path("ctrl_c.py").write_text(CTRL_C)
    save_stand_in(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")

    statuses = []
    after_installing = blocks(TUTORIAL.partition("\n## 2.")[2])
    for commands, shown in itertools.pairwise(after_installing):
        if commands.language == "bash":
            statuses += [run(*words) for words in shell_lines(commands)]
            printed = "".join(capfd.readouterr())
            assert openings(shown.text) - openings(printed) == set(), printed

    assert [status for status in statuses if status] == [128 + signal.SIGINT]
    lines = [json.loads(line) for line in Path("runs/reminders/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    assert lines[-1]["eval_loss"] < lines[0]["loss"]
    assert printed.count("\n  before: ") == printed.count("\n  after:  ") == 3

"""The guide's four examples, written into a copy of the package where it says, serve one training run."""

import json
import os
import shutil
import subprocess
import sys

from tests.docs.manual import ROOT, blocks, pipetrain_arguments, shell_lines, write_files

GUIDE = (ROOT / "docs/contributing.md").read_text()
SMALLER = ["model.config.num_hidden_layers=1", "data.seq_len=8", "launch.device=cpu"]


def test_one_run_uses_all_four_examples(tmp_path):
    for name in ("pipetrain", "conf", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / name)
    write_files(GUIDE, tmp_path)
    assert len([block for block in blocks(GUIDE) if block.file]) == 4

    (words,) = shell_lines(blocks(GUIDE)[-1])
    command = [sys.executable, "-m", "pipetrain", *pipetrain_arguments(words), *SMALLER]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr

    run = tmp_path / "runs/extended"
    plan = json.loads((run / "plan.json").read_text())
    for jobs in plan["jobs"]:
        kinds = [job["kind"] for job in jobs if job["kind"] in ("forward", "backward")]
        assert kinds == ["forward", "forward", "backward", "backward"] * 2
    forward_ops = {op["name"] for stage in plan["stages"] for op in stage["ops"] if op["role"] == "forward"}
    assert "rsqrt" in forward_ops and "pow" not in forward_ops  # RMSNorm is there, without its square
    assert json.loads((run / "model/config.json").read_text())["vocab_size"] == 100
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert lines[-1]["eval_loss"] < lines[0]["loss"] and 0 <= lines[-1]["eval_error_rate"] < 0.9

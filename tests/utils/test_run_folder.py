import os
import subprocess
import sys

import pytest

from pipetrain.utils.errors import RefusedError
from pipetrain.utils.run_folder import checkpoint_paths, claim, is_live, last_run, place_aside

HOLD = """
import sys
from pipetrain.utils.run_folder import claim
with claim(sys.argv[1]):
    print("torch" in sys.modules, flush=True)
    sys.stdin.read()
"""


def test_a_live_run_keeps_others_out_until_it_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"False\n"
        assert is_live(tmp_path)
        with pytest.raises(RefusedError, match=f"another live run.*process {run.pid}"), claim(tmp_path):
            pass
        assert is_live(tmp_path)
        run.kill()
    assert not is_live(tmp_path)
    with claim(tmp_path):
        assert is_live(tmp_path)
    assert not is_live(tmp_path)


@pytest.mark.parametrize("result", ["metrics.jsonl", "model/model.safetensors", "checkpoints/step_5/index.json"])
def test_never_refuses_a_used_folder(tmp_path, result):
    (tmp_path / result).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / result).write_text("work")
    with pytest.raises(RefusedError, match=f"already used.*{result.split('/')[0]}"), claim(tmp_path, "never"):
        pass
    assert (tmp_path / result).read_text() == "work"
    assert not is_live(tmp_path)


def test_a_start_that_saves_nothing_does_not_forget_the_path_that_the_run_began_from(tmp_path):
    config, step = tmp_path / ".hydra/config.yaml", tmp_path / "checkpoints/step_5"
    for file in (config, step / "rank_0.bin"):
        file.parent.mkdir(parents=True)
        file.touch()

    def start(path):
        with claim(tmp_path, path):
            config.write_text(f"checkpoint: {{resume: {path}}}")
            os.utime(step, (1, 1))
            return last_run(tmp_path).had_same_path

    config.write_text("checkpoint: {resume: a}")
    os.utime(config, (0, 0))
    assert [start(path) for path in "aaabb"] == [True, True, True, False, False]


def test_never_accepts_a_folder_where_nothing_was_trained(tmp_path):
    (tmp_path / "plan.json").write_text('{"format": 1, "stages": [], "jobs": []}')
    (tmp_path / "metrics.jsonl").touch()
    with claim(tmp_path, "never"):
        assert is_live(tmp_path)


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "plan.json", "summary.json", "model/layers.py", "checkpoints/step_5/weights.pt"]
)
def test_a_folder_that_was_never_ours_is_refused_if_it_has_one_of_our_names(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"step": 1, "loss": 0.5}\n')
    for _ in range(2):
        with pytest.raises(RefusedError, match=f"not a pipetrain run.*{name.split('/')[0]}"), claim(tmp_path):
            pass


def test_bad_paths_are_refused_before_any_rank_starts(tmp_path):
    missing = str(tmp_path / "step_9")
    with pytest.raises(RefusedError, match="step_9 is not a folder"), claim(tmp_path, missing):
        pass
    (tmp_path / "file").touch()
    with pytest.raises(RefusedError, match="Cannot write to the run folder"), claim(tmp_path / "file"):
        pass


def test_checkpoints_are_ordered_by_number(tmp_path):
    for name in ("step_9", "step_10", "step_11.bak", ".unfinished_step_12", "step_"):
        (tmp_path / name).mkdir()
    assert [path.name for path in checkpoint_paths(tmp_path)] == ["step_10", "step_9"]


def test_nothing_set_aside_is_replaced(tmp_path):
    place_aside(tmp_path, "a.jsonl").touch()
    assert place_aside(tmp_path, "a.jsonl") == tmp_path / "set_aside/a_2.jsonl"

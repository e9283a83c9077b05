import contextlib
import errno
import json
import math
import os
import pty
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from pipetrain.config.schema import LogConfig
from pipetrain.report import progress
from pipetrain.report.curves import draw_curves
from pipetrain.report.run_logger import RunLogger
from pipetrain.utils.errors import RefusedError, RunError

SVG = "{http://www.w3.org/2000/svg}"


def line(step, **values):
    return {"step": step, "loss": 1 / step, "lr": 1e-3, "loss_scale": 1.0, "samples_per_second": 50.0, **values}


def run(folder, first, last, log=None, **values):
    with RunLogger(log or LogConfig(), folder, first, last) as recorder:
        for step in range(first, last + 1):
            recorder.record(line(step, **values))
        recorder.amend(last, {"eval_loss": 0.25})


def metrics(path):
    return [json.loads(text, parse_constant=pytest.fail) for text in path.read_text().splitlines()]


def test_lines_are_strict_json_and_on_disk_at_once(tmp_path):
    with RunLogger(LogConfig(), tmp_path, 1, 2) as recorder:
        recorder.record(line(1, loss=math.nan, grad_norm=math.inf, skipped=True))
        assert metrics(tmp_path / "metrics.jsonl") == [line(1, loss=None, grad_norm=None, skipped=True)]
        recorder.amend(1, {"eval_loss": 1 / 3})
        recorder.amend(1, {"eval_loss": math.nan})  # shorter than what it replaces
        recorder.record(line(2))
    assert metrics(tmp_path / "metrics.jsonl") == [
        line(1, loss=None, grad_norm=None, skipped=True, eval_loss=None),
        line(2),
    ]


def test_a_resume_sets_the_repeated_steps_aside(tmp_path, capsys):
    run(tmp_path, 1, 5, attempt=1)
    run(tmp_path, 4, 6, attempt=2)
    kept = metrics(tmp_path / "metrics.jsonl")
    assert [(each["step"], each["attempt"]) for each in kept] == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    aside = tmp_path / "set_aside/metrics_from_step_4.jsonl"
    assert [each["step"] for each in metrics(aside)] == [4, 5]
    assert str(aside) in capsys.readouterr().err


@pytest.mark.parametrize("tail", [b'\n{"step": 4, "lo', b"\n\0\0\0\xff", b"", b"\n[1]\n\n"])
def test_a_resume_mends_a_torn_end(tmp_path, tail):
    run(tmp_path, 1, 3)
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(path.read_bytes().rstrip() + tail)
    run(tmp_path, 4, 5)
    assert [each["step"] for each in metrics(path)] == [1, 2, 3, 4, 5]


def test_running_a_finished_run_again_changes_nothing(tmp_path):
    run(tmp_path, 1, 3)
    before = (tmp_path / "metrics.jsonl").read_bytes()
    run(tmp_path, 4, 3)
    assert (tmp_path / "metrics.jsonl").read_bytes() == before
    assert not (tmp_path / "set_aside").exists()


def test_a_full_disk_is_explained(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(RunError, match=r"metrics\.jsonl: No space left"):
        run(tmp_path, 1, 3)


def test_plain_lines_are_few_and_tell_the_time_left(tmp_path, capsys, monkeypatch):
    clock = {"now": 0.0}
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock["now"])
    with RunLogger(LogConfig(), tmp_path, 1, 40) as recorder:
        for step in range(1, 41):
            clock["now"] += 0.125
            recorder.record(line(step))
        recorder.amend(40, {"eval_loss": 0.25})
    assert capsys.readouterr().out.splitlines() == [
        "step 1/40  loss 1.0000  lr 1.00e-03  50.0 samples/s",
        "step 17/40  loss 0.0588  lr 1.00e-03  50.0 samples/s  0:03 left",
        "step 33/40  loss 0.0303  lr 1.00e-03  50.0 samples/s  0:01 left",
        "step 40/40  loss 0.0250  lr 1.00e-03  50.0 samples/s",
        "step 40/40  eval_loss 0.2500",
    ]


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    script = f"from tests.report.test_run_logger import run; run({str(tmp_path)!r}, 1, 5)"
    environment = {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    shown = b""
    with subprocess.Popen([sys.executable, "-c", script], stdout=theirs, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how a terminal signals its end
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "5/5", "loss 0.2000", "eval_loss 0.2500"))


class FileLogger:
    def __init__(self, fail_at=None):
        self.fail_at, self.calls = fail_at, []

    def start(self, run_dir, first_step):
        self.path = run_dir / f"calls_{self.fail_at}.json"

    def log(self, step, values):
        if step == self.fail_at:
            raise ConnectionError("the tracker is down")
        self.calls.append([step, values])

    def close(self):
        self.path.write_text(json.dumps(self.calls))


def test_loggers_get_the_numbers_and_a_failing_one_stops_nothing(tmp_path, capsys):
    target = {"_target_": "tests.report.test_run_logger.FileLogger"}
    run(tmp_path, 1, 2, LogConfig(loggers=[{**target, "fail_at": 2}, target]), grad_norm=math.nan)
    first = [1, {"loss": 1.0, "lr": 1e-3, "loss_scale": 1.0, "samples_per_second": 50.0}]
    assert json.loads((tmp_path / "calls_2.json").read_text()) == [first]
    assert json.loads((tmp_path / "calls_None.json").read_text()) == [
        first,
        [2, {**first[1], "loss": 0.5}],
        [2, {"eval_loss": 0.25}],
    ]
    assert "log.loggers.0 failed at step 2" in capsys.readouterr().err


@pytest.mark.parametrize("target, message", [("builtins.dict", "no method log"), ("no_such.Logger", "no_such")])
def test_an_unusable_logger_is_refused(tmp_path, target, message):
    with pytest.raises(RefusedError, match=rf"log\.loggers\.0.*{message}"):
        run(tmp_path, 1, 2, LogConfig(loggers=[{"_target_": target}]))


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(tmp_path, 1, 4, LogConfig(tensorboard=True), attempt=1)
    run(tmp_path, 3, 5, LogConfig(tensorboard=True), attempt=2)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("attempt")] == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]


def test_missing_tensorboard_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(RefusedError, match=r"pipetrain\[tensorboard\]"):
        run(tmp_path, 1, 2, LogConfig(tensorboard=True))


def curves(svg):
    """The points of each figure's line."""
    groups = (each for each in ElementTree.fromstring(svg).iter(f"{SVG}g") if each.get("id") in [*line(1), "eval_loss"])
    paths = {group.get("id"): re.findall(r"[ML] (\S+) (\S+)", group.find(f"{SVG}path").get("d")) for group in groups}
    return {name: [(float(x), float(y)) for x, y in points] for name, points in paths.items()}


def test_the_picture_covers_the_whole_run(tmp_path):
    run(tmp_path, 1, 3)
    run(tmp_path, 4, 6)
    svg = (tmp_path / "curves.svg").read_text()
    lengths = {name: len(points) for name, points in curves(svg).items()}
    assert lengths == {"loss": 6, "eval_loss": 2, "lr": 6, "loss_scale": 6, "samples_per_second": 6}
    heights = [y for _, y in curves(svg)["loss"]]
    assert heights == sorted(heights)  # it falls, and y points down
    assert ">Throughput, samples per second</text>" in svg


def test_a_long_run_is_thinned_but_keeps_its_spike():
    loss = curves(draw_curves({"step": step, "loss": 9 if step == 7777 else 1} for step in range(1, 20001)))["loss"]
    assert len(loss) <= 800
    assert len({y for _, y in loss}) == 2


@pytest.mark.parametrize("values", [[], [None], [0.0, 0.0], [-2.0], [1e-320, 0], [1e38, -1e38], ["text", 1]])
def test_odd_values_are_drawn_inside_the_picture(values):
    lines = [{"step": step, "loss": value, "lr": value, "loss_scale": value} for step, value in enumerate(values, 1)]
    points = [point for curve in curves(draw_curves(lines)).values() for point in curve]
    assert bool(points) == (values not in ([], [None]))
    assert all(0 <= x <= 720 and 0 <= y <= 432 for x, y in points)


def test_matplotlib_loads_after_the_last_step_and_says_nothing(tmp_path):
    script = (
        "import sys; from tests.report.test_run_logger import *\n"
        f"with RunLogger(LogConfig(), {str(tmp_path)!r}, 1, 1) as logger:\n"
        "    logger.record(line(1)); assert 'matplotlib' not in sys.modules"
    )
    unusable = {**os.environ, "MPLCONFIGDIR": os.devnull, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=unusable, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "curves.svg").exists()


def test_a_failure_to_draw_does_not_end_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    run(tmp_path, 1, 2)
    assert re.search(r"Could not write .*curves.svg: .*matplotlib", "".join(capsys.readouterr()))

import os
import pty
import select
import sys

import pytest

from pipetrain.distributed.heartbeat import Heartbeat
from pipetrain.report import phase_view
from pipetrain.report.phase_view import PhaseView
from pipetrain.report.progress import ProgressView
from pipetrain.utils import phases
from pipetrain.utils.phases import phase
from pipetrain.utils.redaction import concealing, hidden_values

LATER = 1e9  # than anything that the clock has seen


@pytest.fixture
def terminal(monkeypatch):
    """Makes the standard streams a terminal. Returns a view on it, and a function that reads what it has been sent."""
    ours, theirs = pty.openpty()

    def read():
        data = b""
        while select.select([ours], [], [], 0.05)[0]:
            data += os.read(ours, 4096)
        return data.decode()

    def attach():
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stdout", stream)
        monkeypatch.setattr(sys, "stderr", stream)
        return PhaseView(theirs), read

    with open(theirs, "w", buffering=1, encoding="utf-8") as stream:
        yield attach
        monkeypatch.undo()
    os.close(ours)


def test_a_file_gets_ever_fewer_lines_and_none_for_a_quick_phase(capsys):
    with open(os.devnull) as file:
        view = PhaseView(file.fileno())
    for second in range(4):
        view.show("planning", LATER + second)
    for second in range(140):
        view.show(f"evaluating, {second} of 200", LATER + 4 + second)
    assert capsys.readouterr().err.splitlines() == [
        f"evaluating, {second} of 200 ({second // 60}:{second % 60:02})" for second in (5, 15, 35, 75, 135)
    ]


def test_a_live_line_makes_room_for_prints_and_for_other_bars(terminal):
    view, read = terminal()
    with view.making_room():
        view.show("planning", LATER)
        view.show("planning", LATER + 2)
        print("a warning")
        print("\rdownloading", end="", flush=True)
        view.show("planning", LATER + 3)
        print()
        view.show("planning", LATER + 4)
        view.show("", LATER + 5)
    clear = "\r\x1b[K"
    assert read() == f"\rplanning (0:02)\x1b[K{clear}a warning\r\n\rdownloading\r\n\rplanning (0:04)\x1b[K{clear}"


def test_the_step_bar_shows_a_phase_unless_it_is_part_of_each_step(terminal):
    view, read = terminal()
    steps = ProgressView(1, 9)
    try:
        for step in (1, 2, 3):
            steps.step({"step": step, "loss": 1.0})
            view.show("waiting for data", LATER + step)
        for second in (4, 6):
            view.show(f"evaluating, {second} of 8", LATER + second)
    finally:
        steps.close()
    shown = read()
    assert "waiting" not in shown and "3/9" in next(part for part in shown.split("\r") if "6 of 8 (0:02)" in part)


def test_another_ranks_innermost_phase_is_seen(monkeypatch):
    heartbeat = Heartbeat(2)
    monkeypatch.setattr(phases, "listeners", [lambda text: heartbeat.post_phase(1, text)])
    with phase("evaluating", 2000) as evaluating:
        evaluating.advance(40)
        with phase("compiling"):
            assert heartbeat.phase() == "compiling"
        heartbeat.post(1, "waiting for data")
        assert heartbeat.phase() == "evaluating, 40 of 2,000"
    assert heartbeat.phase() == ""


def test_the_thread_shows_this_processs_phase_and_clears_it(terminal, monkeypatch):
    view, read = terminal()
    monkeypatch.setattr(phase_view, "LIVE_SECONDS", 0)
    shown = ""
    with phase("exporting"), view.showing():
        for _ in range(600):
            if "exporting" in (shown := shown + read()):
                break
    assert "exporting" in shown and read().endswith("\r\x1b[K")


def test_the_bar_leaves_what_is_printed_as_it_is_and_a_secret_hidden(terminal, monkeypatch):
    _, read = terminal()
    monkeypatch.setenv("COLUMNS", "40")
    with concealing(hidden_values({"MY_TOKEN": "hf_0123456789abcdefghij"})):
        steps = ProgressView(1, 2)
        try:
            print(f"{'a' * 30}?hf_0123456789abcdefghij")
            print("[/b] :smile:", end="", flush=True)
        finally:
            steps.close()
    shown = read()
    assert steps.has_bar and "?${oc.env:MY_TOKEN}" in shown and "[/b] :smile:" in shown

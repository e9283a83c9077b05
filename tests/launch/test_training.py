"""Failures and signals with the real trainer on the ranks."""

import os
import signal

import pytest
import torch

from pipetrain.config.schema import DataConfig
from pipetrain.trainer import loop
from pipetrain.trainer.engine import TrainEngine
from pipetrain.utils.errors import RefusedError, RunError
from tests.support import Result, Scenario, given
from tests.toys import VOCABULARY, TinyLM, tokens

SETTINGS = ("train.steps=4", "checkpoint.every=2")


def job():
    return Scenario(lambda: TinyLM(layers=2, dropout=0.1), tokens(32))


def signalled(number, at_step):
    """Training in which the last rank gets a signal as it begins a step, unless the run has been restarted."""

    def task(config, world):
        plain_step = TrainEngine.step

        def step(training, step, *rest):
            if (step, world.rank, world.restarts) == (at_step, 1, 0):
                os.kill(os.getpid(), number)
            return plain_step(training, step, *rest)

        TrainEngine.step = step
        return loop.train(config, world)

    return task


def test_a_failing_op_names_the_rank_stage_job_and_the_users_line(tmp_path):
    faulty = job()
    faulty.samples[11]["labels"][0] = VOCABULARY
    with pytest.raises(RunError) as caught:
        faulty.launch(tmp_path, *SETTINGS)
    assert str(caught.value).startswith("Rank 1 (stage 1, job forward, microbatch 1) raised IndexError")
    first_frame = str(caught.value).splitlines()[3]
    assert f'toys.py", line {TinyLM.score.__code__.co_firstlineno + 1},' in first_frame


def test_a_stopped_then_killed_run_ends_as_an_unbroken_one(tmp_path):
    unbroken = job().train(tmp_path / "unbroken", *SETTINGS)
    summary = job().launch(tmp_path / "broken", *SETTINGS, task=signalled(signal.SIGTERM, at_step=2))
    assert (summary.steps, summary.stop_signal) == (2, signal.SIGTERM)
    restartable = (*SETTINGS, "launch.max_restarts=1")
    assert job().launch(tmp_path / "broken", *restartable, task=signalled(signal.SIGKILL, at_step=4)).steps == 4
    broken = Result.read(tmp_path / "broken")
    assert [line["loss"] for line in broken.metrics] == [line["loss"] for line in unbroken.metrics]
    torch.testing.assert_close(broken.weights, unbroken.weights, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["dataset", "text"])
def test_nodes_whose_copies_of_the_data_differ_are_refused(tmp_path, source):
    copies = [tmp_path / "first.txt", tmp_path / "second.txt"]
    for copy, word in zip(copies, ("cat", "dog")):
        copy.write_text("a long text " * 40 + word + " and its end" * 40)

    def on_two_nodes(config, world):
        world.local_size = 1
        if source == "text":
            config.data = DataConfig(path=str(copies[world.rank]), tokenizer="bytes", seq_len=8, shuffle=False)
        elif world.rank == 1:
            labels = given("data.train")[20]["labels"]
            labels[0] = (labels[0] + 1) % VOCABULARY
        return loop.train(config, world)

    with pytest.raises(RefusedError, match="Ranks 0 and 1 differ in the training samples"):
        job().launch(tmp_path / "run", *SETTINGS, task=on_two_nodes)

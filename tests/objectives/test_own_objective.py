from functools import partial

import pytest
import torch
from torch.nn import functional

from pipetrain.utils.errors import RefusedError
from tests.families import lora_llama
from tests.objectives.plain import answer_log_probs, assert_trains_as, pad_pairs, pairs, with_dpo
from tests.support import Scenario
from tests.toys import llama

slow = partial(pytest.param, marks=pytest.mark.slow)


class InFourCalls:
    """DPO with a call for each side and model, and the reference first."""

    frozen_models, dropout = {"start": None}, False

    def __call__(self, model, batch, start):
        margin = 0
        for sign, side in ((1, 0), (-1, 1)):
            rows = {key: item.view(2, -1, item.shape[1])[side] for key, item in batch.items()}
            before = answer_log_probs(start, **rows)
            margin = margin + sign * (answer_log_probs(model, **rows) - before)
        return {"loss": -functional.logsigmoid(0.1 * margin).mean(), "margin": margin.mean()}


class Counting:
    calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return model(**batch).loss * self.calls


def returning(model, batch, what):
    loss = model(**batch).loss
    return {"no loss": {"cost": loss}, "a vector": {"loss": loss, "rows": torch.ones(2)}}[what]


def own(name):
    return f"objective._target_={__name__}.{name}"


@pytest.mark.parametrize("layout", ["mesh.pp=3", slow("mesh.pp=2 mesh.dp=2 mesh.zero=3 pipeline.schedule=zb_v")])
def test_several_calls_of_the_model_equal_a_plain_loop(tmp_path, layout):
    job = Scenario(llama, pairs(), pad_pairs)
    lines = assert_trains_as(tmp_path, job, with_dpo(llama), own("InFourCalls"), *layout.split()).metrics
    assert lines[0]["margin"] == pytest.approx(0, abs=1e-4) and lines[1]["margin"] != 0


@pytest.mark.slow
def test_several_calls_leave_each_weight_on_one_stage():
    plan = Scenario(lora_llama, pairs(), pad_pairs).plan(own("InFourCalls"), "mesh.pp=4")
    names = [name for stage in plan.stages for name in stage.parameters]
    assert len(names) == len(set(names)) and all(stage.parameters for stage in plan.stages[:3])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([own("Counting"), "pipeline.capture=graph"], "calls"),
        ([own("returning")], "objective._partial_=true"),
        ([own("returning"), "+objective._partial_=true", "+objective.what=no loss"], "returned no loss"),
        ([own("returning"), "+objective._partial_=true", "+objective.what=a vector"], "'rows' is not a scalar"),
    ],
)
def test_an_objective_that_keeps_state_or_gives_no_scalars_is_refused(overrides, words):
    with pytest.raises(RefusedError, match=words):
        Scenario(llama, pairs(), pad_pairs).plan(*overrides)

"""Packing under the objectives that run a second model."""

from functools import partial

import pytest

from tests.objectives.plain import assert_trains_as, pad_pairs, pairs, with_dpo, with_teacher
from tests.objectives.test_distill import DISTILL, MODELS, teacher, teacher_of
from tests.support import Scenario
from tests.toys import llama, pad, tokens

pytestmark = pytest.mark.slow


def test_dpo(tmp_path):
    job = Scenario(llama, pairs(13), pad_pairs, pairs(3))
    assert_trains_as(tmp_path, job, with_dpo(llama, 0.5), "objective=dpo", "objective.beta=0.5", "data.packing=true")
    assert "packed_attention_backward" in (tmp_path / "plan.json").read_text()


@pytest.mark.parametrize("name", ["few words", "llama"])
def test_distillation(tmp_path, name):
    job = Scenario(MODELS[name], tokens(length=[9, 3, 12, 5, 1]), pad, tokens(3, [4, 10]))
    plain = with_teacher(MODELS[name], partial(teacher_of, name), 2, 0.7)
    assert_trains_as(tmp_path, job, plain, *DISTILL, teacher(name), "data.packing=true")
    assert "packed_attention_backward" in (tmp_path / "plan.json").read_text()

from functools import partial

import pytest

from pipetrain.check import check
from tests.support import Job
from tests.toys import TinyLM, llama, tokens


@pytest.mark.parametrize("more", [["mesh.dp=2", "mesh.zero=2"], ["amp=bf16"], ["amp=fp16", "amp.init_scale=1e6"]])
def test_it_passes_with_dropout_in_the_model(tmp_path, more):
    model = partial(llama, num_hidden_layers=1, attention_dropout=0.5, attention_bias=True)
    job = Job(model, tokens(counted=[1, 5, 0]))
    assert job.launch(tmp_path, "optim=adamw", "train.clip_norm=0.5", *more, task=check)


def check_with_a_wrong_gradient(config, world):
    from pipetrain.runtime.stepper import Stepper

    agree = Stepper._agree

    def spoil(self, *args, **kwargs):
        if (gradient := self._store.resident.get("gradient:blocks.3.norm.bias")) is not None:
            gradient.mul_(1.01)
        return agree(self, *args, **kwargs)

    Stepper._agree = spoil
    return check(config, world)


def test_it_fails_when_one_small_gradient_is_off_by_a_percent(tmp_path, capfd):
    assert not Job(TinyLM, tokens()).launch(tmp_path, "optim=adamw", task=check_with_a_wrong_gradient)
    assert "blocks.3.norm.bias" in capfd.readouterr().out

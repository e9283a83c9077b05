import pytest
import torch
import transformers
from torch import nn

from tests.models.helpers import GPT2, build, custom, hf
from tests.models.hf.test_hf import stock


def frozen(*layers):
    return nn.Sequential(*layers).requires_grad_(False)


def parts(arrange, folder=None):
    model = nn.ModuleDict({"head": nn.Linear(4, 4), "dropout": nn.Dropout()})
    ARRANGEMENTS[arrange](model, lambda: transformers.AutoModelForCausalLM.from_pretrained(folder))
    return model


class OwnTrain(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def backbone():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).requires_grad_(False), nn.Dropout())


ARRANGEMENTS = {
    "teacher": lambda model, _: model.update({"it": frozen(nn.Linear(4, 4), nn.Dropout()).eval()}),
    "frozen in train mode": lambda model, _: model.update({"it": frozen(nn.Linear(4, 4), nn.Dropout())}),
    "all in eval mode": lambda model, _: model.add_module("it", frozen(nn.Linear(4, 4))) or model.eval(),
    "one dropout": lambda model, _: model.dropout.eval(),
    "frozen batch norm": lambda model, _: model.add_module("it", backbone()) or model.it[1].eval(),
    "backbone in eval mode": lambda model, _: model.update({"it": backbone().eval()}),
    "own train": lambda model, _: model.update({"it": OwnTrain(nn.Linear(4, 4), nn.BatchNorm1d(4))}),
    "loaded": lambda model, load: model.update({"student": load(), "it": load().requires_grad_(False)}),
}


def in_eval(model):
    return {name for name, module in model.module.named_modules() if not module.training}


@pytest.mark.parametrize(
    ("arrange", "expected"),
    [
        ("teacher", {"it", "it.0", "it.1"}),
        ("frozen in train mode", set()),
        ("all in eval mode", set()),
        ("one dropout", {"dropout"}),
        ("frozen batch norm", {"it.1"}),
        ("backbone in eval mode", {"it.1"}),
        ("own train", {"it.1"}),
    ],
)
def test_only_what_is_frozen_and_was_left_in_eval_mode_stays_so(arrange, expected):
    assert in_eval(build(custom(parts, arrange=arrange))) == expected


def test_a_loaded_teacher_stays_in_eval_mode_and_a_loaded_student_does_not(tmp_path):
    stock("causal_lm", GPT2).save_pretrained(tmp_path)
    model = build(custom(parts, arrange="loaded", folder=str(tmp_path)))
    assert in_eval(model) == {name for name, _ in model.module.it.named_modules(prefix="it")}


def test_a_teacher_stays_in_eval_mode_beside_adapters():
    model = build(custom(parts, arrange="teacher", lora={"rank": 2, "targets": ["head"]}))
    assert in_eval(model) == {f"base_model.model.{name}" for name in ("it", "it.0", "it.1")}


def with_own_adapters(folder):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True))


def test_the_base_of_adapters_keeps_its_dropout(tmp_path):
    stock("causal_lm", GPT2).save_pretrained(tmp_path)
    for config in (hf(tmp_path, lora={"rank": 2}), custom(with_own_adapters, folder=str(tmp_path))):
        model = build(config)
        assert any(isinstance(module, torch.nn.Dropout) and module.p for module in model.module.modules())
        assert in_eval(model) == set()

"""A pass is added in one file."""

import importlib
import sys

import pytest

from pipetrain.compiler import passes
from pipetrain.compiler.passes import cpu, registry
from tests.support import Scenario
from tests.toys import TinyLM, tokens

TOY = """
import torch

from pipetrain.compiler.passes.registry import register_pass


@register_pass("toy", order=250, devices=["cpu"])
def multiply_before_adding(step, context):
    for node in list(step.find(torch.ops.aten.addmm.default)):
        with step.before(node):
            product = step.add(torch.ops.aten.mm.default, *node.args[1:])
            step.replace(node, step.add(torch.ops.aten.add.Tensor, product, node.args[0]))
"""


@pytest.fixture
def toy_file(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY)
    monkeypatch.setattr(cpu, "__path__", [*cpu.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "PASSES", list(registry.PASSES))
    importlib.reload(passes)
    yield
    del sys.modules[f"{cpu.__name__}.toy"]


def test_a_new_file_is_a_pass_with_its_name_devices_and_place(toy_file):
    def fires(*overrides):
        stages = Scenario(lambda: TinyLM(layers=1), tokens()).plan(*overrides).stages
        return not any(op.name == "addmm" for stage in stages for op in stage.ops)

    names = [each.name for each in registry.PASSES]
    assert names.index("simplify") < names.index("toy") < names.index("split_convolutions")
    assert fires("launch.device=cpu")
    assert not fires("launch.device=cpu", "pipeline.disabled_passes=[toy]")
    assert not fires("launch.device=cuda")


def test_a_name_is_taken_once():
    with pytest.raises(ValueError, match="already a pass named 'attention'"):
        registry.register_pass("attention", order=1)(print)

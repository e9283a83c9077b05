import pytest
import torch

from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.support import Scenario

ON = "cuda_graph.enabled=true"


def regions(*overrides, model=toys.TinyLM):
    return [stage.regions for stage in Scenario(model, toys.tokens()).plan(ON, *overrides).stages]


def test_each_job_is_one_graph_when_nothing_breaks_it():
    first, last = regions("pipeline.schedule=zb_h1")
    for lines in (first, last):
        assert [line.partition(" of ")[0] for line in lines[:-1]] == [
            f"{kind}: graph" for kind in ("forward", "backward_input", "backward_weight")
        ]
    assert regions("pipeline.schedule=gpipe")[0][-1] == "buffers and graphs for 4 microbatches in flight"
    assert Scenario(toys.TinyLM, toys.tokens()).plan().stages[0].regions == ()


@pytest.mark.parametrize("name", ["layer_norm", "aten.native_layer_norm.default", "aten::native_layer_norm"])
def test_a_blacklisted_op_breaks_each_block(name):
    (lines,) = regions("mesh.pp=1", f"cuda_graph.blacklist=['{name}']")
    assert [line for line in lines if "break" in line] == [
        f"forward: break at native_layer_norm in blocks.{index}.norm: in cuda_graph.blacklist" for index in range(4)
    ]
    assert sum(line.startswith("forward: graph") for line in lines) == 5


def test_an_unknown_op_is_refused_and_an_unused_one_noted():
    with pytest.raises(RefusedError, match=r"no op 'gelo'\. Did you mean 'gelu'"):
        regions("cuda_graph.blacklist=[gelo]")
    notes = Scenario(toys.TinyLM, toys.tokens()).plan(ON, "cuda_graph.blacklist=[selu]").notes
    assert any("has no op 'selu'. Did you mean 'gelu'" in note for note in notes)


class Awkward(toys.TinyLM):
    def forward(self, input_ids, labels):
        x = self.hidden(input_ids)
        x = x.masked_fill(x > 2, x.detach().mean())
        return self.score(x, labels) + x[input_ids > 15].sum() + torch.linalg.matrix_exp(x[0, :2, :2]).sum()


def test_waits_shapes_and_communication_stay_outside():
    (lines,) = regions("mesh.pp=1", model=Awkward)
    for op, reason in [
        ("masked_fill", "host waits"),
        ("index", "depend on values"),
        ("linalg_matrix_exp", "host waits"),
    ]:
        assert any(line.startswith(f"forward: break at {op}") and reason in line for line in lines), lines
    (lines,) = regions("mesh.pp=1", "mesh.tp=2", model=toys.llama)
    assert any(line.endswith(": communication") for line in lines)

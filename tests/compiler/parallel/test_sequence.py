"""Between the divided matmuls, each tp rank has its own share of the tokens."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nodes import op_name
from pipetrain.ir.plan import Kind, Role
from pipetrain.trainer.build import plan_job
from tests import support
from tests.compiler.parallel.test_tensor_parallel import TP2, WHOLE_TOKENS
from tests.support import Scenario, assert_equals_plain
from tests.toys import TinyLM, llama, pad, tokens


class Delicate(TinyLM):
    """Its padding would turn to NaN, and it has a weight for each position, a lookup and a sum over the tokens."""

    def __init__(self):
        super().__init__(layers=2, width=18)
        self.gain, self.places = nn.Parameter(torch.ones(18)), nn.Parameter(torch.randn(12, 18))

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        x = self.blocks[0](x / x.norm(dim=-1, keepdim=True) * self.gain + self.places[: x.shape[1]])
        x = x + self.places[:1] * functional.embedding((x[..., 0] / x.abs().amax(-1) + 1).long(), self.places)
        return self.score(self.blocks[1](x), labels) + (x + 1).square().sum() / 1000


def test_lengths_that_the_ranks_do_not_divide(tmp_path):
    rows = tokens(9, length=[5, 4, 11, 2, 1, 1, 7, 6, 1])
    settings = "mesh.pp=1", "mesh.tp=3", "train.epochs=1", "train.clip_norm=0.5", "train.loss_weight=samples"
    assert_equals_plain(tmp_path, Delicate, rows, *settings, collate=partial(pad, mask=False))


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_a_rank_stores_and_sends_half(recompute):
    job = Scenario(partial(llama, hidden_size=128, intermediate_size=256), tokens(length=16))
    settings = "pipeline.split=[model.layers.1]", f"pipeline.recompute={recompute}"
    whole, half = (job.plan(*settings, f"mesh.tp={tp}").stages for tp in (1, 2))
    assert (half[0].forward_bytes, half[1].backward_bytes) == (whole[0].forward_bytes / 2, whole[1].backward_bytes / 2)
    if recompute == "none":
        assert all(ours.cost.activation_bytes <= 0.55 * one.cost.activation_bytes for ours, one in zip(half, whole))
    else:  # the results of the two reduce-scatters in a block are kept too
        assert half[0].cost.activation_bytes <= 3 * half[0].forward_bytes + 1024


@pytest.mark.parametrize(("setting", "name"), [([], "reduce_scatter"), ([WHOLE_TOKENS], "all_reduce")])
def test_an_inputs_gradient_is_summed_while_the_weights_gradients_are_computed(setting, name, monkeypatch):
    job = Scenario(partial(llama, num_hidden_layers=1), tokens())
    monkeypatch.setattr(support, "_GIVEN", job.objects())
    config = job.config(*TP2, *setting, "data.prefetch=false")
    (stage,) = plan_job(config, Mesh({"tp": 2}), torch.device("cpu"))[2].compiled.variants[0].variant.stages
    nodes = stage.programs[Kind.BACKWARD].nodes
    names = list(map(op_name, nodes))
    starts = [index for index, node in enumerate(nodes) if node.kwargs.get("overlap")]
    assert [names[index] for index in starts] == [name] * 3
    # The head; gate and up; q, k and v.
    assert [names[index : names.index("wait", index)].count("addmm_") for index in starts] == [1, 2, 3]


def test_a_norms_gradient_is_summed_once_a_step():
    plan = Scenario(partial(TinyLM, layers=1), tokens()).plan(*TP2)
    assert not [op for op in plan.stages[0].ops if (op.name, op.role) == ("all_reduce", Role.BACKWARD_WEIGHT)]
    assert [str(job) for job in plan.jobs[0][-3:]] == ["sync_gradients", "sync_scale", "optimize"]

"""What some transformers families do in `forward`, each reduced to a few lines."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn

from pipetrain.models.hf.modules import text_limits
from pipetrain.utils.errors import RefusedError
from tests.eager.jobs import Trained
from tests.eager.test_stages import SAMPLES, SPLIT, WIDTH, Net
from tests.support import Scenario


def casts_a_module_to_its_own_type(net, x):
    """As the router of Switch Transformers does."""
    for block in net.blocks:
        x = block.to(torch.float32)(x)
    return x


def clamps_a_weight(net, x, bound=100.0):
    """As Gemma 3n does, to bounds that its weights stay far from."""
    for block in net.blocks:
        block.linear.weight.data.clamp_(-bound, bound)
        x = block(x)
    return x


def averages_over_ranks(net, x):
    """As the loss of LW-DETR does with its number of boxes."""
    h = net.late(net.early(x))
    count = (h > 0).sum().float()
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(count)
        count = count / torch.distributed.get_world_size()
    return h / count


class Doubled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, h):
        return 2 * self.linear(h).tanh()


def replaces_its_modules(net, x):
    """As BigBird does when a batch is too short for sparse attention. The new modules take the old weights."""
    for index, block in enumerate(net.blocks):
        if not isinstance(block, Doubled):
            net.blocks[index] = Doubled()
            net.blocks[index].linear = block.linear
    return net.late(net.early(x))


JOBS = {
    body.__name__: (Scenario(partial(Net, body), SAMPLES),)
    for body in (casts_a_module_to_its_own_type, clamps_a_weight, averages_over_ranks, replaces_its_modules)
}
JOBS["auto_clamps_a_weight"] = *JOBS["clamps_a_weight"], "pipeline.capture=auto"
JOBS["graph_averages_over_ranks"] = *JOBS["averages_over_ranks"], "pipeline.capture=graph"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("families"), JOBS, "pipeline.capture=eager", SPLIT)


@pytest.mark.parametrize("name", JOBS)
def test_it_equals_a_plain_loop(trained, name):
    trained.assert_equals_plain(name)


def test_a_clamp_that_changes_a_weight_is_refused(tmp_path):
    job = Scenario(partial(Net, partial(clamps_a_weight, bound=0.1)), SAMPLES)
    with pytest.raises(RefusedError, match=r"clamp_.* changes a parameter while the model runs"):
        job.train(tmp_path, "pipeline.capture=eager", "mesh.pp=1")


def test_a_parameter_that_is_replaced_after_planning_is_refused(tmp_path):
    def replaces_late(net, x):
        net.calls = getattr(net, "calls", 0) + 1
        if net.calls == 14:
            net.blocks[0].linear.bias = nn.Parameter(torch.ones(WIDTH))
        return net.late(net.early(x))

    job = Scenario(partial(Net, replaces_late), SAMPLES)
    with pytest.raises(RefusedError, match=r"sets blocks.0.linear.bias to a new parameter"):
        job.train(tmp_path, "pipeline.capture=eager", SPLIT, "train.steps=4")


def test_a_model_with_two_vocabularies_declares_no_limits():
    """As MusicGen, which reads text and writes sound."""
    assert text_limits(transformers.PreTrainedModel(transformers.MusicgenConfig())) == (None, None)

import pytest
import torch
from torch import nn

from pipetrain.data.facts import DataFacts
from pipetrain.errors import RefusedError
from pipetrain.models import build_whole
from tests.models import builders
from tests.models.helpers import SEED, assert_starts_as, build, custom, is_deferred


def test_a_list_of_specs_computes_what_its_layers_do_under_deepspeeds_names():
    module = build_whole(custom(builders.layer_specs), DataFacts())
    torch.manual_seed(SEED)
    embed, first, second = nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
    tokens, mask = torch.randint(20, (2, 5)), torch.rand(2, 5) > 0.3
    hidden = second(first(embed(tokens)) * mask[..., None]) * mask[..., None]
    expected = nn.LayerNorm(8)(hidden.tanh()) @ embed.weight.t()

    torch.testing.assert_close(module(tokens=tokens, mask=mask), expected)
    torch.testing.assert_close(module((tokens, mask)), expected)
    assert " ".join(module.state_dict()) == "tied_modules.embed.weight 1.weight 1.bias 2.weight 4.weight 4.bias"

    model = build(custom(builders.layer_specs))
    assert model.notes == []
    assert is_deferred(model)
    assert_starts_as(model, module)


def test_a_faulty_list_is_refused():
    with pytest.raises(RefusedError, match="tied_weight_attr 'wieght', but its parameters are: weight"):
        build(custom(builders.layer_specs, tied_weight_attr="wieght"))
    with pytest.raises(RefusedError, match="item 1 is <class"):
        build(custom(builders.list_with_a_class))

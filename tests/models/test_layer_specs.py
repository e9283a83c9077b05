import json
import os
from functools import partial

import pytest
import torch
from torch import nn

from pipetrain.utils.errors import RefusedError
from tests.models import builders
from tests.models.helpers import SEED, assert_starts_as, build, custom, is_deferred, whole
from tests.support import Scenario


def test_a_list_of_specs_computes_what_its_layers_do_under_deepspeeds_names():
    module = whole(custom(builders.layer_specs))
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


def token_loss(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train_on_deepspeed(settings, samples, steps, config, world):
    """Each step's loss on DeepSpeed's own pipeline engine."""
    import deepspeed

    os.environ["LOCAL_RANK"] = str(world.rank)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to build, and used only for inference
    deepspeed.init_distributed("gloo")
    losses = []

    def recorded_loss(logits, labels):
        losses.append(token_loss(logits, labels))
        return losses[-1]

    module = deepspeed.PipelineModule(builders.layer_specs(), 2, loss_fn=recorded_loss, partition_method="uniform")
    start = whole(config).state_dict()
    module.load_state_dict({name: start[name] for name in module.state_dict()})
    optimizer = torch.optim.SGD(module.parameters(), **settings["optimizer"]["params"])
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)[0]
    loader = torch.utils.data.DataLoader(samples, settings["train_micro_batch_size_per_gpu"])
    microbatches = (((batch["tokens"], batch["mask"]), batch["labels"]) for batch in loader)
    for _ in range(steps):
        engine.train_batch(microbatches)
    result = [torch.stack(losses).view(steps, -1).mean(1).tolist() if losses else None]
    torch.distributed.broadcast_object_list(result, src=1)
    return result[0]


@pytest.mark.slow
def test_losses_agree_with_deepspeeds_own_pipeline_engine(tmp_path):
    settings = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "optimizer": {"type": "SGD", "params": {"lr": 0.3, "momentum": 0.9}},
    }
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    samples = [{"tokens": row, "mask": (row > 4).long(), "labels": row.roll(1)} for row in torch.randint(20, (32, 5))]
    job = Scenario(builders.layer_specs, samples, loss=token_loss)
    expected = job.launch(tmp_path / "theirs", task=partial(train_on_deepspeed, settings, samples, 4))
    ours = job.train(tmp_path / "ours", f"deepspeed.config={tmp_path / 'ds.json'}", "train.steps=4", "optim.lr=0.3")
    assert [line["loss"] for line in ours.metrics] == pytest.approx(expected, rel=1e-4)

"""Builders that initialise their weights in the many ways that real code does."""

import copy
import functools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn


def layers(width=160):
    return nn.Sequential(
        nn.Embedding(50, width, padding_idx=3),
        nn.Linear(width, width),
        nn.LayerNorm(width),
        nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last),
        nn.BatchNorm2d(5),
        nn.LSTM(8, width),
        nn.MultiheadAttention(width, 4),
    )


def initialisers():
    model = nn.Sequential(*(nn.Linear(150, 140) for _ in range(9)))
    nn.init.trunc_normal_(model[0].weight, std=0.5, a=-0.6, b=0.6)
    nn.init.trunc_normal_(model[1].weight, mean=0.0, std=1.0, a=1.0, b=1.5)
    nn.init.orthogonal_(model[2].weight)
    nn.init.eye_(model[3].weight)
    nn.init.sparse_(model[4].weight[:, :5], 0.3)
    nn.init.xavier_normal_(model[5].weight)
    nn.init.constant_(model[6].bias, 0.3)
    model[7].weight.data.bernoulli_(0.3).mul_(2).sub_(1)
    model[8].weight.data = torch.poisson(torch.rand(140, 150) * 20)
    return model.append(nn.Linear(3, 3))


def views_and_data():
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(4)))
    early_view = model[0].weight.data[10:20].t()
    model[0].weight.data.normal_()
    early_view.mul_(3)
    model[1].weight.data.copy_(model[0].weight.data.t())
    model[0].weight.data[::2] = 0
    model[2].weight.data = torch.cat([torch.randn(100, 200), torch.ones(100, 200)]) / math.sqrt(200)
    with torch.no_grad():
        model[3].weight[torch.randperm(200)[:7]] = 1.5
        model[3].weight.div_(model[3].weight.norm(dim=1, keepdim=True))
        scale = torch.ones(200)
        model[3].bias.mul_(scale)
        scale.fill_(9)
    flat = torch.randn(300, 200)
    model.left, model.right = (nn.Parameter(half) for half in flat.chunk(2, dim=1))
    model.legacy = nn.Parameter(torch.Tensor(170, 170))
    nn.init.kaiming_uniform_(model.legacy)
    model.literal = nn.Parameter(torch.tensor([1.0, 2.0]))
    model.literal.data[1:].normal_()
    return model


def copies_and_ties():
    layer = nn.TransformerEncoderLayer(144, 4, 200, batch_first=True)
    layer.register_buffer("noise", torch.randn(150, 150))
    model = nn.ModuleDict({"embed": nn.Embedding(130, 144), "body": nn.TransformerEncoder(layer, 3)})
    model["body"].layers[1].linear1.weight.data.mul_(0.5)
    model["head"] = nn.Linear(144, 130, bias=False)
    model["head"].weight = model["embed"].weight
    model["frozen"] = copy.deepcopy(model["head"]).requires_grad_(False)
    nn.init.normal_(model["head"].weight, std=0.02)
    return model


def constants():
    model = nn.Linear(300, 300)
    angles = torch.arange(400).unsqueeze(1) * torch.exp(torch.arange(0, 128, 2) * -0.1)
    table = torch.zeros(400, 128)
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    model.register_buffer("table", table)
    model.register_buffer("mask", torch.ones(300, 300, dtype=torch.bool).tril(), persistent=False)
    model.rates = [rate.item() for rate in torch.linspace(0, 0.1, 4)] + torch.arange(3).tolist()
    model.plain = table[:200] * 2
    model.nested = {"noise": [torch.randn(5)]}
    return model


def reads_random_values():
    model = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200))
    model[1].weight.data.div_(model[0].weight.std().item())
    model.rates = [*torch.rand(3).tolist(), int(torch.randint(9, ())), float(torch.rand(4).numpy().sum())]
    model.register_buffer("pair", torch.tensor([torch.rand(()), torch.rand(())]))
    model.register_buffer("chosen", (torch.rand(40) > 0.5).nonzero())
    return model.append(nn.Linear(4, 4))


def weight_norms():
    return nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(150, 150)),
        nn.utils.weight_norm(nn.Conv1d(80, 80, 3)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(150, 150)),
    )


def generators():
    own = torch.Generator().manual_seed(5)
    model = nn.Sequential(nn.Linear(140, 140))
    model[0].weight.data.normal_(generator=own)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(torch.initial_seed() + 1)
        model.append(nn.Linear(140, 140))
    model.append(nn.Linear(140, 140))
    nn.init.trunc_normal_(model[2].weight, generator=own)
    model[2].bias.data.copy_(torch.from_numpy(np.random.rand(140)) * random.random())
    return model


def probes_shapes():
    body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.5), nn.Flatten(), nn.LazyLinear(30))
    return nn.Sequential(body, nn.Linear(body(torch.rand(2, 3, 16, 16)).shape[1], 2))


def odd_large_sizes():
    """Large enough to be passed over in chunks, with counts that are no multiple of 16."""
    return nn.Sequential(nn.Embedding(1001, 531), nn.Linear(1024, 513), nn.Embedding(1024, 512), nn.Linear(3, 3))


def half_precision():
    return nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(200)).to(torch.bfloat16)


def stack(width=8, depth=2, tied=False):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    if tied:
        model[-1].weight = model[0].weight
    return model


def tied_with_buffers():
    model = stack(tied=True).append(nn.BatchNorm1d(8))
    model.register_buffer("scratch", torch.rand(3), persistent=False)
    return model


def loads_state_dict(path):
    model = stack()
    model.load_state_dict(torch.load(path))
    return model


def loads_by_assignment(path):
    with torch.device("meta"):
        model = stack()
    model.load_state_dict(torch.load(path), assign=True)
    return model


def loads_through_numpy(path):
    model = stack()
    for parameter, value in zip(model.parameters(), torch.load(path).values()):
        parameter.detach().numpy()[...] = value.numpy()
    return model


def loads_in_threads(path):
    model = stack()
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda parameter, value: parameter.data.copy_(value), model.parameters(), torch.load(path).values()
            )
        )
    return model


@functools.cache
def cached_noise():
    return torch.rand(200, 200, generator=torch.Generator().manual_seed(1))


def sparse_after_cache():
    model = stack()
    model.register_buffer("noise", cached_noise())
    model.graph = torch.eye(3).to_sparse().coalesce()
    return model


def shares_memory():
    model = stack()
    model[1].weight = nn.Parameter(model[0].weight.t())
    return model


def lazy():
    return nn.LazyLinear(3)


def on_meta():
    return nn.Linear(2, 2, device="meta")


def broken():
    return nn.Linear(2, 2).weight @ torch.ones(3)


def no_module():
    return {"model": stack()}


def language_model(tie_by_hand=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=40, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = LlamaForCausalLM(config)
    if tie_by_hand:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


def wraps_language_model():
    return nn.ModuleDict({"body": language_model(), "head": nn.Linear(40, 2)})


def loads_pretrained(path):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path)


class Embed(nn.Embedding):
    def forward(self, inputs):
        tokens, mask = inputs
        return super().forward(tokens), mask


class Masked(nn.Linear):
    def forward(self, inputs):
        hidden, mask = inputs
        return super().forward(hidden) * mask.unsqueeze(-1), mask


def layer_specs(tied_weight_attr="weight"):
    from deepspeed.pipe import LayerSpec, TiedLayerSpec

    def project(embed, hidden):
        return hidden @ embed.weight.t()

    return [
        TiedLayerSpec("embed", Embed, 20, 8, tied_weight_attr=tied_weight_attr),
        LayerSpec(Masked, 8, 8),
        LayerSpec(Masked, 8, out_features=8, bias=False),
        lambda inputs: inputs[0].tanh(),
        nn.LayerNorm(8),
        TiedLayerSpec("embed", Embed, 20, 8, forward_fn=project, tied_weight_attr=tied_weight_attr),
    ]


def list_with_a_class():
    return [nn.Linear(2, 2), nn.ReLU]

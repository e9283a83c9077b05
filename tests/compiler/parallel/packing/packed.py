"""Models and batches with padding, and a packed step that runs in this process, which is quicker than on ranks."""

from collections import Counter

import torch
import transformers
from torch import nn
from torch.nn import functional

from pipetrain.codegen.codegen import generate
from pipetrain.distributed.devices import resolve_mesh
from pipetrain.ir.plan import Kind
from pipetrain.trainer.build import plan_job
from tests import families, support
from tests.support import Scenario

WIDTH, VOCABULARY = 16, families.VOCABULARY
FILLERS = {"input_ids": 0, "labels": -100}


def rows(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]
    return [{"input_ids": row, "labels": row} for row in ids]


def pad(samples, side="right", width=0):
    """With one `width` for all, a run needs one graph."""
    width = max(width, *(len(sample["input_ids"]) for sample in samples))

    def padded(row, filler):
        return functional.pad(row, (0, width - len(row))[:: 1 if side == "right" else -1], value=filler)

    ids, labels = (torch.stack([padded(at[name], filler) for at in samples]) for name, filler in FILLERS.items())
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def hf(config, kind="CausalLM", **changes):
    """With no weight too small to show."""
    settings = transformers.AutoConfig.for_model(**config | changes)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(settings)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.3)
    return model


def causal(query, key, value, mask):
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def shifted(logits, labels, mask):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Own(nn.Module):
    """A user's model: learned positions, `attend` in each layer, then `mix` and `score`."""

    def __init__(self, attend=causal, score=shifted, mix=None, layers=1):
        super().__init__()
        self.attend, self.score, self.mix = attend, score, mix
        self.embed, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(64, WIDTH))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(layers))
        self.outputs = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids) + self.positions[: input_ids.shape[1]]
        for layer, output in zip(self.layers, self.outputs):
            heads = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in layer(x).chunk(3, 2))
            x = x + output(self.attend(*heads, attention_mask).transpose(1, 2).flatten(2))
        return self.score(self.head(x + self.mix(x) if self.mix else x), labels, attention_mask)


class PackedStep:
    """The programs of a packed run on one rank, which starts with `batch`."""

    def __init__(self, build, batch, *overrides, packing=True):
        self.samples = size = len(batch["input_ids"])
        job = Scenario(build, [{}] * size, lambda _: batch)
        sizes = f"train.batch_size={size}", f"train.microbatch_size={size}"
        config = job.config(f"data.packing={packing}", "data.prefetch=false", "mesh.pp=1", *sizes, *overrides)
        support._GIVEN.update(job.objects())
        self.variants = plan_job(config, resolve_mesh(config), torch.device("cpu"))[2]
        self.plan = self.variants.compiled.plan
        self.ops = Counter(op.name for op in self.plan.stages[0].ops)
        torch.manual_seed(0)
        self.model = build().train()

    def run(self, batch, training=True):
        """The loss, and the gradients by name."""
        bound = self.variants.bind(batch, self.samples, 0, training=training)
        parameters, loss = dict(self.model.named_parameters()), torch.zeros((), dtype=torch.float64)
        gradients = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        kinds = {"parameter": parameters, "gradient": gradients, "buffer": dict(self.model.named_buffers())}
        resident = {f"{kind}:{name}": at.detach() for kind, named in kinds.items() for name, at in named.items()}
        programs = bound.variant.stages[0].programs
        totals = {at.meta["key"] for each in programs.values() for at in each.resident if "total" in at.name}
        resident |= {name: loss.clone() for name in totals} | {"total:loss": loss, **bound.variant.constants}
        values = {**bound.values, "scalar:seed": torch.ones(()), "scalar:share": torch.ones(()).double()}
        with torch.no_grad():
            generate(programs[Kind.PREPARE], "prepare")(resident, resident)
            for kind in (Kind.FORWARD, Kind.BACKWARD):
                generate(programs[kind], kind)(values, resident)
        return loss.float(), gradients

    def assert_equals_plain(self, batch, training=True):
        loss, gradients = self.run(batch, training)
        self.model.train(training).zero_grad()
        output = self.model(**batch)
        expected = getattr(output, "loss", output)
        expected.backward()
        torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=1e-6)
        for name, parameter in self.model.named_parameters() if training else ():
            plain = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            assert (gradients[name] - plain).norm() <= 1e-3 * plain.norm() + 1e-6, name

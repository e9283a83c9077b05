"""Dividing a model among tp ranks changes neither its loss nor its gradients, and costs few collectives."""

import dataclasses
import itertools
import json
import random
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.fx import Graph
from torch.nn import functional

from pipetrain.compiler.parallel import rules
from pipetrain.ir.mesh import PARTIAL, Mesh, Placement
from pipetrain.ir.nodes import is_collective, leaves, op_name, value
from pipetrain.ir.plan import Kind, Role
from pipetrain.trainer.build import plan_job
from pipetrain.trainer.engine import TrainEngine
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.torch_private import TorchDispatchMode, tree_map_only
from tests import families, support
from tests.support import Scenario, assert_equals_plain, slow_among
from tests.toys import TinyLM, llama, pad, tokens

aten = torch.ops.aten

TP2 = "mesh.pp=1", "mesh.tp=2"
COLLECTIVES = {"all_reduce", "all_gather", "reduce_scatter"}
WHOLE_TOKENS = "mesh.sequence_parallel=false"
tied_llama = partial(llama, tie_word_embeddings=True)


def stock(kind, config):
    return getattr(transformers, f"AutoModelFor{kind}").from_config(transformers.AutoConfig.for_model(**config))


def with_biases(kind, config):
    """Biases start at zero, which would hide one that is added on every rank."""
    model = stock(kind, config)
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, std=0.2) if name.endswith("bias") or parameter.dim() == 2 else None
    return model


def sharded(plan):
    return {name: tp for stage in plan.stages for name, (_, tp) in stage.parameters.items() if tp != "replicate"}


def collectives(plan, module=""):
    ops = (op for stage in plan.stages for op in stage.ops if module in op.module)
    return Counter((op.role, op.name) for op in ops if op.name in COLLECTIVES)


def placements(globs):
    return "mesh.placements={" + ", ".join(f"'{glob}': '{at}'" for glob, at in globs.items()) + "}"


# The rules


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((aten.reshape.default if op is aten.view.default else op, args, kwargs or {}))
        return op(*args, **kwargs or {})


def sample_calls():
    torch.manual_seed(0)
    x, y = (torch.randn(4, 4, 4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    matrix, vector, ids = y[0, 0], y[0, 0, 0], torch.randint(4, (4, 4))
    attend = functional.scaled_dot_product_attention
    with Calls() as calls:
        results = [
            *(x * vector + y[:, :1], x.where(y > 0, vector), x.masked_fill(matrix > 0, 1), functional.gelu(x).float()),
            *(x.view(16, 16), x.view(2, 8, 2, 8), x.unsqueeze(1).squeeze(1), x[:1].expand(2, 4, 4, 4, 4)),
            *(x.permute(2, 0, 3, 1), x.transpose(1, -1), matrix.t(), x[:, 1:3], x.select(1, 2), *x.unbind(2)),
            *(torch.cat([x, y], 1), torch.stack([x, y], -2), *x.split(2, 2), *x.split([1, 3], -1), x.tril()),
            *(x.softmax(1), x.log_softmax(-1), x.cumsum(2), x.sum(), x.sum((0, -1)), x.mean(1, True), x.amax(2)),
            *(x.norm(dim=1), x.new_ones(4), x.flip(1), x.roll(1, 2), functional.pad(x, (0, 0, 2, 2), value=3)),
            *(x.index_select(1, ids[0]), x.select_scatter(y[0], 1, 2), x.slice_scatter(y[:, :2], 1, 0, 2)),
            *(x[0, 0] @ matrix, torch.addmm(vector, x[0, 0], matrix, beta=2), x[0].baddbmm(y[0], y[1]), x[0] @ y[0]),
            *(functional.embedding(ids, matrix, 1), functional.embedding(ids, matrix, scale_grad_by_freq=True)),
            *(functional.layer_norm(x, [4], vector, vector), functional.layer_norm(x, [4, 4])),
            torch.view_as_real(torch.view_as_complex(x.view(4, 4, 8, 2)).conj() * 1j),
            *(attend(x, y, y, is_causal=True), attend(x, y, y, y.detach()), attend(x, y, y, y[:, :1].detach())),
            *(attend(x, y[:, :heads], x[:, :heads], enable_gqa=True) for heads in (1, 2)),
        ]
        sum((result * torch.randn_like(result)).sum() for result in results).backward()
    return calls.seen


def part_of(whole, placement, rank):
    if placement == PARTIAL:
        return whole * (rank == 0)
    if placement.dim is None:
        return whole
    dim = placement.dim
    return whole.unflatten(dim, (placement.groups, 2, -1)).select(dim + 1, rank).flatten(dim, dim + 1).contiguous()


def as_node(op, args, kwargs, result):
    graph = Graph()

    def placeholder(tensor):
        node = graph.placeholder("tensor")
        node.meta["val"] = tensor
        return node

    node = graph.call_function(op, *tree_map_only(torch.Tensor, placeholder, (args, kwargs)))
    node.meta["val"] = result
    return node


def run_part(op, args, kwargs, result, layout, rank):
    wanted = iter(layout.inputs)
    args, kwargs = tree_map_only(torch.Tensor, lambda whole: part_of(whole, next(wanted), rank), (args, kwargs))
    if op in rules.RESHAPES or op in rules.SIZED:
        shape = part_of(result, layout.results[0], rank).shape
        return [args[0].reshape(shape) if op in rules.RESHAPES else op(args[0], shape, *args[2:], **kwargs)]
    return list(leaves(op(*args, **kwargs)))


@torch.no_grad()
def test_every_way_to_divide_an_op_gives_the_parts_of_its_whole_result():
    with torch.enable_grad():
        calls = sample_calls()
    divided = set()
    for op, args, kwargs in calls:
        if op in (aten.randn_like.default, aten.empty_like.default, aten.new_empty.default) or op.name().endswith("_"):
            continue
        result = op(*args, **kwargs)
        node = as_node(op, args, kwargs, result)
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)] + list(leaves(result))
        layouts = {
            rules.follow(node, index, Placement("shard", dim, groups), 2)
            for (index, tensor), groups in itertools.product(enumerate(tensors), (1, 2))
            for dim, size in enumerate(getattr(tensor, "shape", ()))
            if size % (2 * groups) == 0
        }
        for layout in (at for at in layouts if at and not rules.crosses_words(node, at)):  # those are rewritten
            divided.add(op.overloadpacket.__name__)
            ranks = [run_part(op, args, kwargs, result, layout, rank) for rank in range(2)]
            for whole, placement, *parts in zip(leaves(result), layout.results, *ranks, strict=True):
                if whole is not None:
                    expected = [whole] if placement == PARTIAL else [part_of(whole, placement, at) for at in range(2)]
                    found = [sum(parts)] if placement == PARTIAL else parts
                    torch.testing.assert_close(found, expected, msg=f"{op} with {layout}")
    assert {"reshape", "addmm", "cat", "sum", "_scaled_dot_product_flash_attention_for_cpu_backward"} <= divided
    assert torch.__version__ < "2.13" or {"native_layer_norm_backward", "embedding", "roll"} <= divided


def test_attention_with_dropout_is_divided_in_backward_only_as_in_forward():
    tensors = [torch.empty(2, 4, 8, 8, device="meta") for _ in range(5)]
    args = *tensors, torch.empty(2, 4, 8), None, None, 8, 8, 0.1, False, torch.empty(2), torch.empty(())
    node = as_node(aten._scaled_dot_product_flash_attention_backward.default, args, {}, tuple(tensors[:3]))
    by_head = Placement("shard", 1)
    assert rules.follow(node, 0, by_head, 2) is None
    assert rules.follow(node, 4, by_head, 2).results == (by_head,) * 3


# The plan


@pytest.mark.parametrize("amp", ["fp32", "bf16"])
def test_a_llama_block_costs_two_all_reduces_each_way(amp):
    model = partial(llama, hidden_size=64, num_attention_heads=16, num_key_value_heads=8, num_hidden_layers=3)
    plan = Scenario(model, tokens(), pad).plan("mesh.pp=2", "mesh.dp=4", "mesh.tp=8", f"amp={amp}", WHOLE_TOKENS)
    assert collectives(plan, "layers") == {(Role.FORWARD, "all_reduce"): 6, (Role.BACKWARD_INPUT, "all_reduce"): 6}
    columns = dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], "shard:0")
    found = Counter((name.split(".")[-2], at) for name, at in sharded(plan).items() if "layers" in name)
    assert found == dict.fromkeys([*columns.items(), ("o_proj", "shard:1"), ("down_proj", "shard:1")], 3)
    assert {"replicate", "shard:1", "partial:sum"} <= {op.placement for op in plan.stages[0].ops}
    assert any("all-reduces along tp" in line for line in plan.stages[-1].collectives)
    assert any("Left replicated" in note and "model.norm.weight" in note for note in plan.notes)


@pytest.mark.slow
def test_other_lengths_and_evaluation_cost_no_more_collectives(monkeypatch):
    job = Scenario(llama, tokens(), pad)
    monkeypatch.setattr(support, "_GIVEN", job.objects())
    config = job.config(*TP2, "data.prefetch=false")
    variants = plan_job(config, Mesh({"pp": 1, "tp": 2}), torch.device("cpu"))[2]
    # In each direction: two for each block, and one for the embedding or the head. Backward also gathers five again.
    for training, scatters, gathers in ((True, 10, 15), (False, 5, 5)):
        (stage,) = variants.bind(pad(tokens(2, length=[5, 11])), 2, 0, training=training).variant.stages
        nodes = (*stage.programs[Kind.FORWARD].nodes, *stage.programs[Kind.BACKWARD].nodes)
        large = Counter(op_name(node) for node in filter(is_collective, nodes) if value(node).shape[-1] == 32)
        assert (large["reduce_scatter"], large["all_gather"], large["all_reduce"]) == (scatters, gathers, 0)


def test_auto_says_why_heads_that_do_not_divide_stay_replicated():
    plan = Scenario(llama, tokens()).plan("mesh.pp=1", "mesh.tp=3")
    assert {name.split(".")[3] for name in sharded(plan) if "layers" in name} == {"mlp"}
    assert any("3 equal parts" in note and "q_proj" in note for note in plan.notes)


def test_a_head_divided_by_the_user_computes_only_its_own_gradient():
    job = Scenario(partial(TinyLM, layers=1), tokens())
    plan = job.plan(*TP2, placements({"head.weight": "shard:0"}), "pipeline.disabled_passes=[fuse_accumulation]")
    assert sharded(plan) == {"head.weight": "shard:0"}
    # Two float64 for each of the 16 tokens, and no logits.
    assert "forward: 1 all-gather along tp, 256 B per microbatch" in plan.stages[0].collectives
    products = [op.placement for op in plan.stages[0].ops if (op.module, op.name) == ("head", "mm")]
    assert products == ["shard:1", "partial:sum", "shard:0"]


@pytest.mark.parametrize(
    ("globs", "message"),
    [
        ({"*.upp.weight": "shard:0"}, r"'\*.upp.weight' matches no parameter"),
        ({"blocks.[0-11].up.weight": "shard:0"}, r"mesh.placements: \[0-11\] in .* one character"),
        ({"*.up.*": "shard:1"}, r"blocks.0.up.bias shard:1, but its shape \[48\] has no dimension 1"),
        ({"embed.weight": "shard:0"}, r"embed.weight shard:0, but dimension 0 of \[32, 24\] cannot be split"),
        ({"*.up.weight": "shard:0", "blocks.1.*": "replicate"}, "conflict.*blocks.1.up.weight shard:0.*replicate"),
        ({"embed.*": "shard:-1", "head.*": "replicate"}, "conflict.*embed.weight shard:-1.*head.weight replicate"),
    ],
)
def test_placements_are_refused_by_name(globs, message):
    with pytest.raises(RefusedError, match=message):
        Scenario(partial(TinyLM, width=24, tied=True), tokens()).plan("mesh.tp=3", placements(globs))


# On real ranks


@pytest.mark.parametrize(
    "layout", [[], ["mesh.dp=2", "mesh.zero=3", "pipeline.schedule=zb_v", "mesh.keep_gathered=false"]]
)
def test_a_tied_llama_with_uneven_labels_and_clipping(tmp_path, layout):
    overrides = "mesh.tp=2", "train.clip_norm=0.5", "+optim.momentum=0.9", f"launch.blocking={bool(layout)}"
    ours = assert_equals_plain(tmp_path, tied_llama, tokens(counted=[1, 7, 3, 0, 5]), *layout, *overrides)
    assert ours.metrics[0]["grad_norm"] > 0.5


FAMILIES = {
    "bert": ("MaskedLM", families.BERT, "masked", 5),
    "vit": ("ImageClassification", families.VIT, "labelled image", 4),
    "t5": ("Seq2SeqLM", families.T5, "translation", 12),
    "one key head": ("CausalLM", families.LLAMA, "next token", 5),
}


@pytest.mark.parametrize("family", slow_among(FAMILIES, "vit", "t5"))
def test_model_families(tmp_path, family):
    kind, config, data, reductions = FAMILIES[family]
    model, samples = partial(with_biases, kind, config), families.samples(data)
    assert_equals_plain(tmp_path, model, samples, *TP2, "train.steps=1")
    ops = json.loads((tmp_path / "plan.json").read_text())["stages"][0]["ops"]
    assert sum(op["name"] == "reduce_scatter" and op["role"] == "forward" for op in ops) == reductions


@pytest.mark.slow
def test_changing_lengths_and_evaluation_with_plain_attention(tmp_path):
    model = partial(llama, num_hidden_layers=1, attn_implementation="eager")
    samples = tokens(8, length=[5, 3, 9, 9, 7, 2, 12, 7])
    assert_equals_plain(tmp_path, model, samples, *TP2, collate=pad, eval_samples=samples[2:6])


def test_half_precision(tmp_path):
    model = partial(tied_llama, num_hidden_layers=1, num_key_value_heads=4)
    assert_equals_plain(tmp_path, model, tokens(), "mesh.pp=1", "mesh.tp=4", "amp=bf16")


def gradient_errors(config, world):
    """The worst error of this rank's gradients, for each of several random placements."""
    module = support.given("model")
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    errors = []
    for seed in range(4):
        choose = random.Random(seed).choice
        globs = {name: choose(["replicate", *(f"shard:{at}" for at in range(len(shapes[name])))]) for name in shapes}
        training = TrainEngine(
            dataclasses.replace(config, mesh=dataclasses.replace(config.mesh, placements=globs)), world
        )
        training.start_afresh()
        module.load_state_dict({name: training.model.values[name].read() for name in shapes}, strict=False)
        batch = next(training.loader)
        module.zero_grad()
        module(**batch.microbatches[0].batch).loss.backward()

        def compare(outcome, training=training):
            for bucket in training.store.buckets.values():
                for name, _, _, gradient in bucket.pieces():
                    whole, shard = (
                        module.get_parameter(name).grad,
                        training.store.param_specs[name].placements.get("tp"),
                    )
                    expected = whole if shard is None else whole.chunk(2, shard.dim)[world.coordinate["tp"]]
                    errors.append(float((gradient / outcome.divisor - expected).norm() / (whole.norm() + 1e-4)))

        training.stepper.before_update = compare
        training.step(1, batch, 0.0)
    return from_all_ranks(errors, world)


def from_all_ranks(item, world):
    everyone = [None] * world.mesh.size()
    dist.all_gather_object(everyone, item, group=world.control)
    return everyone


@pytest.mark.parametrize(
    ("kind", "config", "data"),
    [
        ("CausalLM", families.LLAMA | {"num_key_value_heads": 2, "tie_word_embeddings": True}, "next token"),
        pytest.param("MaskedLM", families.BERT | {"attn_implementation": "eager"}, "masked", marks=pytest.mark.slow),
    ],
    ids=["llama", "bert"],
)
def test_any_placements_give_the_same_gradients(tmp_path, kind, config, data):
    job = Scenario(partial(with_biases, kind, config | {"num_hidden_layers": 1}), families.samples(data))
    everyone = job.launch(tmp_path, *TP2, "train.batch_size=2", task=gradient_errors)
    assert all(len(errors) >= 4 * 11 and all(error < 1e-3 for error in errors) for errors in everyone)


class Masks(nn.Module):
    """With one sample, each bias's gradient is zero exactly where the dropout after it dropped."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 128), nn.Dropout(), nn.Linear(128, 64)) for _ in "ab")

    def forward(self, x):
        return sum(functional.dropout(block(x)).softmax(-1)[:, 0].sum() for block in self.blocks)


def dropped(config, world):
    training = TrainEngine(config, world)
    training.start_afresh()
    masks = {}

    def look(_):
        pieces = (piece for bucket in training.store.buckets.values() for piece in bucket.pieces())
        masks.update({name: (gradient == 0).tolist() for name, _, _, gradient in pieces if name.endswith("bias")})

    training.stepper.before_update = look
    runs = []
    for _ in range(2):
        training.step(1, next(training.loader), 0.0)
        runs.append(dict(masks))
    return from_all_ranks(runs, world)


def test_dropout_is_shared_where_replicated_and_differs_between_shards(tmp_path):
    job = Scenario(Masks, [{"x": torch.ones(8)}])
    overrides = "train.batch_size=1", "train.microbatch_size=1", WHOLE_TOKENS
    (first, again), (second, _) = job.launch(tmp_path, *TP2, *overrides, task=dropped)
    assert first == again
    shards = [rank[f"blocks.{block}.0.bias"] for rank in (first, second) for block in (0, 1)]
    assert all(len(mask) == 64 and 12 < sum(mask) < 52 for mask in shards) and len(set(map(tuple, shards))) == 4
    for name in ("blocks.0.2.bias", "blocks.1.2.bias"):
        assert first[name] == second[name] and 12 < sum(first[name]) < 52


class Spiking(TinyLM):
    """Overflows in the last row of one bias's gradient, and nowhere else, when the batch says so."""

    def forward(self, input_ids, labels, spike):
        x, block = self.hidden(input_ids), self.blocks[-1]
        bias = block.up.bias * 1
        bias.register_hook(lambda gradient: gradient / ~(spike.any() & (torch.arange(len(bias)) == len(bias) - 1)))
        return self.score(x + block.down(functional.linear(x, block.up.weight, bias).tanh()), labels)


def watch_overflow(config, world):
    """For each step: whether this rank overflowed, skipped and changed its weights, and its next scale."""
    training = TrainEngine(config, world)
    training.start_afresh()
    buckets, seen = training.store.buckets.values(), []
    training.stepper.before_update = lambda _: seen.append(
        [not all(at.owned_gradients.isfinite().all() for at in buckets)]
    )
    for step, batch in zip(range(1, 4), training.loader):
        before = torch.cat([bucket.weights for bucket in buckets])
        skipped = training.step(step, batch, 0.1).skipped
        changed = not torch.equal(before, torch.cat([bucket.weights for bucket in buckets]))
        seen[-1] += skipped, changed, training.stepper.scaler.scale
    return from_all_ranks(seen, world)


def test_an_overflow_on_one_rank_of_eight_makes_all_skip(tmp_path):
    samples = [sample | {"spike": torch.tensor(index == 6)} for index, sample in enumerate(tokens(12))]
    mesh = "mesh.dp=2", "mesh.tp=2", "mesh.zero=1", "pipeline.split=[blocks.1]", "train.batch_size=4"
    job = Scenario(partial(Spiking, layers=2), samples)
    everyone = job.launch(tmp_path, *mesh, "amp=fp16", "amp.init_scale=256", task=watch_overflow)
    assert [sum(rank[step][0] for rank in everyone) for step in range(3)] == [0, 1, 0]
    expected = [[False, True, 256], [True, False, 128], [False, True, 128]]
    assert [[step[1:] for step in rank] for rank in everyone] == [expected] * 8


class Jitter(torch.autograd.Function):
    """Stands for a kernel that sums in no fixed order."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return torch.ops.tests.jitter(gradient)


def replicated_weights(config, world):
    @torch.library.custom_op("tests::jitter", mutates_args=())
    def jitter(x: torch.Tensor) -> torch.Tensor:
        return x * (1 + 1e-4 * world.rank)

    jitter.register_fake(torch.empty_like)
    training = TrainEngine(config, world)
    training.start_afresh()
    for step, batch in zip((1, 2), training.loader):
        training.step(step, batch, 0.1)
    specs, tensors = training.store.param_specs, training.store.tensors
    kinds = {name: at.partial_gradient for name, at in specs.items() if not at.placements}
    return kinds, from_all_ranks({name: tensors[name].tolist() for name in kinds}, world)


def test_replicated_weights_stay_identical_under_kernels_that_are_not(tmp_path):
    class Jittering(TinyLM):
        def __init__(self):
            super().__init__(layers=1, width=18)
            self.gain = nn.Parameter(torch.ones(8, 18))

        def hidden(self, input_ids):
            return Jitter.apply(super().hidden(input_ids) * Jitter.apply(self.gain))

    kinds, ranks = Scenario(Jittering, tokens()).launch(tmp_path, "mesh.pp=1", "mesh.tp=3", task=replicated_weights)
    assert set(kinds.values()) == {True, False} and ranks[0] == ranks[1] == ranks[2]

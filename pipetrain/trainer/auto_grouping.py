"""`train.group_by_length=auto`: whether a step's result is the same however its samples share microbatches.

It is so if the loss is one mean that is weighed by its own denominator, and no sample's part of it depends on its
padding or on another row. The packing pass proves the latter from the graph, as it must before it drops the padding.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from pipetrain.compiler.cache.plan_cache import cache_of
from pipetrain.compiler.capture.capture import CapturedStep
from pipetrain.compiler.capture.guards import changing_sizes, serves
from pipetrain.compiler.compile import CompiledStep, check_packing
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.loss_terms import CROSS_ENTROPIES, Terms
from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.data.collate import is_sequence
from pipetrain.data.loader import fingerprint
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import StepGraph, ancestors, changed_buffers, origin, same_sizes
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nodes import Source, is_random, op_name, symbols, value
from pipetrain.utils.errors import RefusedError

_PROBE_LENGTHS = (7, 17)  # tokens. Both need padding, to different widths
_DROPOUT = ("dropout", "bernoulli", "attention")


def decide_grouping(config: Config, data: Data, captured: CapturedStep, compiled: CompiledStep) -> list[str]:
    """Sets `data.may_group`, and returns a note for the user."""
    # Only the built-in sources that pad know their longest samples in advance.
    is_padded = data.digest is not None and data.longest and config.data.collate is None and not config.data.packing
    has_choice = config.train.batch_size > compiled.example.samples
    if config.train.group_by_length != "auto" or not (is_padded and has_choice):
        return []
    obstacle = _of_settings(config) or _of_step(data, captured, compiled)
    data.may_group = obstacle is None
    if obstacle:
        return [f"Samples are not grouped by length, because {obstacle}."]
    return ["Each step's samples are grouped by length, which saves padding and leaves the result as it is."]


def _of_settings(config: Config) -> str | None:
    """The graph shows how tokens meet. It does not show all that a user's code may do with pooled rows or sizes."""
    model, objective = config.model, config.objective
    has_own_model = model.kind != "hf" or model.trust_remote_code or isinstance(objective.teacher, dict)
    if has_own_model or config.loss.target or objective.kind == "custom":
        return "a model or loss of your own may depend on which samples share a microbatch"
    if config.log.outputs:
        return "log.outputs are computed for each microbatch"
    return None if config.train.loss_weight == "auto" else "train.loss_weight is not the loss's own denominator"


def _of_step(data: Data, captured: CapturedStep, compiled: CompiledStep) -> str | None:
    if (probe := _probe(data, compiled.example)) is None:
        return "they are all short"
    if not probe.batch["attention_mask"][:, 0].all():
        return "padding on the left shifts their positions"
    try:
        capturer, largest = captured.capturer, captured.largest or captured.graph
        graph = largest if _serves(largest, probe, compiled.example) else capturer(probe, True)
        context = PlanContext(compiled.context.hardware, Mesh({}), replace(compiled.context.settings, packing=True))

        def check() -> str | None:
            sizes: Any = graph.mode.shape_env
            # The largest's programs and their guard are made, so nothing more may be assumed of its sizes.
            with sizes.suppress_guards() if graph is largest else nullcontext():
                return _of_graph(replace(graph.copy(), batch=probe), context)

        return cache_of(capturer).remember("check of grouping", graph, context, check, fingerprint(dict(probe.batch)))
    except RefusedError:
        return "padding or other rows may act on a sample's result"
    except Exception as error:  # a graph that the packing pass does not understand can still be trained
        return f"the model's graph could not be analysed ({type(error).__name__}: {error})"


def _serves(graph: StepGraph, probe: FlatBatch, example: FlatBatch) -> bool:
    """Whether the graph is as good as the probe's own, and has one length wherever packing would ask for that."""
    if not (graph.training and changing_sizes(probe, example) == graph.sizes.keys() and serves(graph, probe)):
        return False
    traced = [value(graph.inputs[Source.BATCH.key(str(index))]).shape for index in range(len(probe.tensors))]
    first, *others = (at for at, shape in zip(traced, probe.shapes()) if shape == probe.batch["attention_mask"].shape)
    return not symbols(first[:-1]) and all(same_sizes(first, other) for other in others)


def _of_graph(step: StepGraph, context: PlanContext) -> str | None:
    if changed_buffers(step):
        return "the model updates buffers from each microbatch"
    if not _is_one_mean(step):
        return "the loss is more than one mean"
    if any(is_random(node) and not any(word in op_name(node) for word in _DROPOUT) for node in step.ops()):
        return "the model draws random numbers besides dropout"
    if _uses_length(step):
        return "the model computes with the padded length"
    check_packing(step, context)
    return None


def _probe(data: Data, example: FlatBatch) -> FlatBatch | None:
    """A microbatch with padding. Its lengths are not the first one's, so that they are traced as symbols."""
    samples, probes = [data.train[index] for index in data.longest], []
    longest = {key: max((sample[key] for sample in samples), key=torch.numel) for key in samples[0]}
    for length in _PROBE_LENGTHS:
        end = {key: item[-length:] if is_sequence(item) else item for key, item in longest.items()}
        probe = FlatBatch.of(data.collate([end] * example.samples), example.samples)
        if probe.shapes() != example.shapes() and not probe.batch["attention_mask"].all():
            probes.append(probe)
    return max(probes, key=lambda probe: len(changing_sizes(probe, example)), default=None)


def _is_one_mean(step: StepGraph) -> bool:
    """Over labels or over samples. The terms that an objective records, such as distillation's, share one count."""
    loss = step.outputs["loss"]
    terms = Terms(step, loss, step.batch.samples).of_loss
    recorded = ancestors(node for node in step.outputs.values() if node is not loss)
    if len(terms) > 1 and all(term.is_mean and term.node in recorded for term in terms):
        return True
    if len(terms) != 1 or not terms[0].is_mean:
        return False
    counts = terms[0].counts
    return counts[0].target in CROSS_ENTROPIES if len(counts) == 1 else not (counts or symbols(terms[0].divisors))


def _uses_length(step: StepGraph) -> bool:
    """As a number, or in a branch, as rotary embeddings that stretch for long inputs do."""
    arithmetic = (
        node
        for node in step.ops()
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) and not origin(node).backward
    )
    return bool(step.size_tests) or any(symbols(at.args) and value(at).is_floating_point() for at in arithmetic)

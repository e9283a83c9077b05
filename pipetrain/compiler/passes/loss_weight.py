"""Finds the loss weight for `train.loss_weight=auto`: the count that the loss is a mean over."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from pipetrain.codegen import microbatch_weight as weights
from pipetrain.codegen.unread_counts import refuse_unread_counts
from pipetrain.compiler.passes.loss_terms import CROSS_ENTROPIES, MEAN, Term, Terms, divisor_of
from pipetrain.ir.graph import StepGraph, ancestors, fingerprints, origin, reads, same_sizes
from pipetrain.ir.nodes import Source, argument, has_side_effect, is_random, op_name, source, symbols, value
from pipetrain.ir.program import Program

aten = torch.ops.aten


def add_loss_weight(step: StepGraph) -> tuple[Program | None, Node | None]:
    """The program that gives a batch's counts before the step, and the weight if only the forward pass tells it.

    For such a late weight the program gives an estimate. With neither, the weight is the number of samples.
    """
    loss, samples = step.outputs["loss"], step.batch.samples
    terms = Terms(step, loss, samples)
    if not (means := _deciding(step, terms, loss, samples)):
        return None, None
    if program := _counting(step, means, terms.binders):
        return program, None
    if len({_identity(term, terms.binders) for term in means}) > 1:
        raise weights.ambiguous([origin(term.node).line for term in means])
    for division in {division for term in means for division in term.divisions}:
        _spare_zero(step, division)
    estimate, late_weight = _estimating(step, means[0], terms.binders), _add_weight(step, means[0])
    _apply_late_weight(step, loss, late_weight)
    return estimate, late_weight


def _apply_late_weight(step: StepGraph, loss: Node, weight: Node) -> None:
    """Scales the backward pass by the weight as it comes; the update divides by the sum."""
    seed = step.inputs[Source.SCALAR.key("seed")]
    if seed.users:  # evaluation has no backward pass
        first = next(node for node in step.ops() if origin(node).backward)
        with step.before(first):
            weighted = step.add(aten.mul.Tensor, seed, weight)
        weighted.meta["origin"] = origin(loss)._replace(backward=True)
        seed.replace_all_uses_with(weighted, lambda user: user is not weighted)


def _deciding(step: StepGraph, terms: Terms, loss: Node, samples: int) -> list[Term]:
    """The means whose counts must agree, and give the weight."""
    behind = ancestors([loss]) - terms.in_rows
    entropies = [node for node in step.find(*CROSS_ENTROPIES) if node in behind and argument(node, "reduction") == MEAN]
    if entropies:
        return [Term(entropies[0], True, counts=(entropies[0],))] if len(entropies) == 1 else []
    largest = max((term.coefficient for term in terms.of_loss), default=0.0)
    main = [term for term in terms.of_loss if term.coefficient > weights.AUXILIARY * largest]
    refuse_unread_counts(terms, [term.node for term in main if not _inputs(term, terms.binders)])
    means = [term for term in main if term.is_mean]
    # A mean over all elements goes by the samples, unless it is a cross-entropy over tokens written by hand.
    is_entropy = any(
        op_name(node) in ("_log_softmax", "logsumexp") and not same_sizes(value(node.args[0]).shape[:-1], [samples])
        for node in ancestors(at.node for at in means)
    )
    return means if is_entropy or any(_inputs(term, terms.binders) for term in means) else []


def _arguments(count: Node) -> list[Any]:
    is_entropy = count.target in CROSS_ENTROPIES
    return [argument(count, name) for name in ("target", "weight", "ignore_index")] if is_entropy else [count]


def _mask(binder: Any) -> tuple[Node, Sequence[Any]] | None:
    """For an op that picks elements by one mask: that mask, and the shape that it is broadcast to."""
    if binder.target is aten.masked_select.default:
        with value(binder).fake_mode:
            return binder.args[1], tuple(torch.broadcast_tensors(*map(value, binder.args))[0].shape)
    indices = [index for index in binder.args[1] if index is not None] if op_name(binder) == "index" else []
    return (indices[0], tuple(value(indices[0]).shape)) if len(indices) == 1 else None


def _unknowns(arguments: Any, binders: Mapping[str, Node]) -> dict[str, Node]:
    """For each number in `arguments` that depends on values, the node that has those values."""
    names = sorted(symbols(arguments) & binders.keys())
    return {name: mask[0] if (mask := _mask(binders[name])) else binders[name] for name in names}


def _inputs(term: Term, binders: Mapping[str, Node]) -> list[Any]:
    sizes = _unknowns((term.divisors, term.multipliers), binders)
    return [*(item for count in term.counts for item in _arguments(count)), *sizes.values()]


def _identity(term: Term, binders: Mapping[str, Node]) -> Hashable:
    """Equal for terms whose counts are computed alike, but for sizes and constant factors."""
    inputs = _inputs(term, binders)
    needed = ancestors(item for item in inputs if isinstance(item, Node))
    names = fingerprints(sorted(needed))
    return tuple(names.get(item, item) for item in inputs), frozenset(filter(is_random, needed))


def _counting(step: StepGraph, means: Sequence[Term], binders: Mapping[str, Node]) -> Program | None:
    """Every rank knows the counts before the step starts, if they follow from the batch alone."""
    wanted = {item for term in means for item in _inputs(term, binders) if isinstance(item, Node)}
    wanted.update(guard for term in means for guard, _ in term.guards)
    numbers: list[Any] = [(term.divisors, term.multipliers) for term in means]
    while True:
        needed = ancestors(wanted)
        unknowns = _unknowns([numbers, [(node.args, node.kwargs) for node in needed]], binders)
        if needed.issuperset(unknowns.values()):
            break
        wanted.update(unknowns.values())
    if reads(needed) - {Source.BATCH, Source.CONSTANT} or any(is_random(at) or has_side_effect(at) for at in needed):
        return None
    graph = Graph()
    copies: dict[Any, Node] = {}
    picking = {binders[name]: name for name in unknowns}
    for node in step.graph.nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if "device" in node.kwargs:
                copies[node].update_kwarg("device", torch.device("cpu"))
        elif node in picking and (mask := _mask(node)):  # it picks from activations, but the mask tells how many
            picked = graph.call_function(weights.picked, (copies[mask[0]], mask[1]))
            picked.meta["binds"] = {picking[node]: None}

    def copy(count: Node) -> Node:
        if count.target not in CROSS_ENTROPIES:
            return copies[count]
        return graph.call_function(weights.labels_counted, tuple(copies.get(at, at) for at in _arguments(count)))

    results = []
    for term in means:
        inputs = ancestors(item for item in _inputs(term, binders) if isinstance(item, Node))
        by_shape = Source.BATCH not in reads(inputs)
        factors = (*map(copy, term.counts), *term.divisors)
        guards = tuple((copies[guard], inside) for guard, inside in term.guards)
        guarded = graph.call_function(weights.guarded, (guards, term.divisors, term.multipliers)) if guards else None
        line = origin(term.node).line
        results.append(graph.call_function(weights.count, (factors, term.multipliers, by_shape, line, guarded)))
    return Program(
        tuple(node for node in graph.nodes if not source(node)),
        resident=frozenset(node for node in graph.nodes if source(node) is Source.CONSTANT),
        sends=tuple(results),
    )


def _estimating(step: StepGraph, term: Term, binders: Mapping[str, Node]) -> Program | None:
    """The count as if nothing were left out. It stands in for a late weight, so that the loss scale is near."""
    known = set(step.sizes.values())
    sizes: list[Any] = []
    for size in term.divisors:
        masks = [_mask(binders[name]) for name in symbols(size) - known]
        sizes += masks[0][1] if len(masks) == 1 and masks[0] else [size]
    for count in term.counts:
        sizes += _counted_shape(argument(count, "target") if count.target in CROSS_ENTROPIES else count, known)
    if not symbols((sizes, term.multipliers)) <= known:
        return None
    estimate = Graph().call_function(weights.count, (tuple(sizes), term.multipliers, False, ""))
    return Program((estimate,), frozenset(), sends=(estimate,))


def _counted_shape(node: Any, known: set[str]) -> Sequence[Any]:
    """The shape of what is counted, before any of it is picked by values, as in `labels[mask]`."""
    while op_name(node) != "mean":
        shape = getattr(value(node), "shape", ())
        if (not same_sizes(shape, [1] * len(shape)) and symbols(shape) <= known) or not node.all_input_nodes:
            return shape
        node = node.all_input_nodes[0]
    return ()


def _add_weight(step: StepGraph, term: Term) -> Node:
    with step.before(term.node.next, like=term.node):
        weight = step.add(aten.ones.default, [], dtype=torch.float32, device=step.device)
        for count in term.counts:
            factor = step.add(operator.getitem, count, 1) if count.target in CROSS_ENTROPIES else count
            factor = step.add(aten._to_copy.default, step.add(aten.squeeze.default, factor), dtype=torch.float32)
            weight = step.add(aten.mul.Tensor, weight, factor)
        for op, numbers in ((aten.mul.Tensor, term.divisors), (aten.div.Tensor, term.multipliers)):
            for number in numbers:
                weight = step.add(op, weight, number)
    return weight


def _spare_zero(step: StepGraph, division: Any) -> None:
    """A microbatch whose late weight is 0 runs all the same, and 0 / 0 would spoil the whole step's gradients."""
    if not isinstance(divisor := divisor_of(division), Node):
        return
    with step.before(division):
        safe = step.add(aten.masked_fill.Scalar, divisor, step.add(aten.eq.Scalar, divisor, 0), 1)
    for user in list(divisor.users):
        if user is division or (origin(user).backward and origin(user).position == origin(division).position):
            user.replace_input_with(divisor, safe)

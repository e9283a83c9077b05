"""Finds the programs for each microbatch, and captures and plans new ones for other shapes and for evaluation."""

from collections.abc import Hashable, Mapping
from typing import Any

from pipetrain.codegen.microbatch_weight import given_weight
from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.capture.guards import Guard, changing_sizes
from pipetrain.compiler.compile import GraphStep, GuardedVariant, plan_variant
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.nodes import Source
from pipetrain.ir.program import BoundMicrobatch, Variant

_KEPT_VARIANTS = 64


class VariantCache:
    """`capturer` must be the one that gave `compiled` its graph."""

    def __init__(self, compiled: GraphStep, capturer: Capturer) -> None:
        self.compiled, self.capturer = compiled, capturer
        self.planned = 0  # how many variants, counting those that were dropped
        self._variants: dict[Hashable, list[tuple[Guard, Variant]]] = {}
        for guarded in compiled.variants:
            self._add(guarded, compiled.training)

    def get(self, batch: FlatBatch, training: bool) -> tuple[Variant, dict[str, int]]:
        """The variant, and the values of its symbolic sizes for this batch."""
        for guard, variant in self._variants.get(self._key(batch, training), ()):
            if (sizes := guard.bind(batch)) is not None:
                return variant, sizes
        new = plan_variant(self.capturer(batch, training), self.compiled.context, self.compiled.assignment)
        self._add(new, training)
        sizes = new.guard.bind(batch)
        assert sizes is not None, "a graph is valid for the batch that it was captured on"
        return new.variant, sizes

    def bind(self, batch: Mapping[str, Any], samples: int, index: int, *, training: bool) -> BoundMicrobatch:
        flat = FlatBatch.of(batch, samples)
        variant, sizes = self.get(flat, training)
        tensors = {Source.BATCH.key(str(at)): tensor.contiguous() for at, tensor in enumerate(flat.tensors.values())}
        weight = given_weight(batch, self.compiled.context.settings.train.loss_weight)
        values = {**tensors, **sizes}
        values |= variant.pack(values) if variant.pack else {}
        return BoundMicrobatch(variant, values, index, samples, flat.tokens(), weight)

    def _key(self, batch: FlatBatch, training: bool) -> Hashable:
        changing = changing_sizes(batch, self.compiled.example)
        fixed = tuple(
            None if (index, dimension) in changing else size
            for index, shape in enumerate(batch.shapes())
            for dimension, size in enumerate(shape)
        )
        return training, batch.structure(), fixed

    def _add(self, new: GuardedVariant, training: bool) -> None:
        if sum(map(len, self._variants.values())) >= _KEPT_VARIANTS:
            max(self._variants.values(), key=len).pop(0)
        self._variants.setdefault(self._key(new.batch, training), []).append((new.guard, new.variant))
        self.planned += 1

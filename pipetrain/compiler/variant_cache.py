"""Finds the programs for each microbatch, and captures and plans new ones for other shapes and for evaluation."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from pipetrain.codegen.microbatch_weight import given_weight
from pipetrain.compiler.cache.plan_cache import cache_of
from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.capture.guards import Guard, changing_sizes
from pipetrain.compiler.compile import GraphStep, GuardedVariant
from pipetrain.compiler.parallel.packing import SKIP_PADDING
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import batch_values
from pipetrain.ir.program import BoundMicrobatch, Variant
from pipetrain.utils.garbage import collected_seldom

_KEPT_VARIANTS = 64


class VariantCache:
    """`capturer` must be the one that gave `compiled` its graph."""

    def __init__(self, compiled: GraphStep, capturer: Capturer) -> None:
        self.compiled, self.capturer = compiled, capturer
        self.planned = 0  # how many variants, counting those that were dropped
        self._variants: dict[Hashable, list[tuple[Guard, Variant]]] = {}
        for guarded in compiled.variants:
            self._add(guarded, self._key(guarded.batch, compiled.training, compiled.leaves_out(guarded.batch)))

    def bind(self, batch: Mapping[str, Any], samples: int, index: int, *, training: bool) -> BoundMicrobatch:
        flat = FlatBatch.of(batch, samples)
        weight = given_weight(batch, self.compiled.context.settings.train.loss_weight)
        variant, values = self._fill(flat, training, self.compiled.leaves_out(flat))
        return BoundMicrobatch(variant, values, index, samples, flat.tokens(), weight)

    def _fill(self, batch: FlatBatch, training: bool, leaves_out: frozenset[str]) -> tuple[Variant, dict[str, Any]]:
        variant, sizes = self._get(batch, training, leaves_out)
        values = batch_values(batch, {}) | sizes
        try:
            return variant, values | (variant.pack(values) if variant.pack else {})
        except Exception:  # as for the first microbatch, in `leave_out`
            if SKIP_PADDING not in leaves_out:
                raise
        return self._fill(batch, training, leaves_out - {SKIP_PADDING})  # this batch's padding can reach the loss

    def _get(self, batch: FlatBatch, training: bool, leaves_out: frozenset[str]) -> tuple[Variant, dict[str, int]]:
        """The variant, and the values of its symbolic sizes for this batch."""
        key = self._key(batch, training, leaves_out)
        for guard, variant in self._variants.get(key, ()):
            if (sizes := guard.bind(batch)) is not None:
                return variant, sizes
        context = replace(self.compiled.context, leaves_out=leaves_out)
        with collected_seldom():
            step = self.capturer(batch, training)
            new = cache_of(self.capturer).plan_variant(step, context, self.compiled.assignment)
        self._add(new, key)
        sizes = new.guard.bind(batch)
        assert sizes is not None, "a graph is valid for the batch that it was captured on"
        return new.variant, sizes

    def _key(self, batch: FlatBatch, training: bool, leaves_out: frozenset[str]) -> Hashable:
        changing = changing_sizes(batch, self.compiled.example)
        fixed = tuple(
            None if (index, dimension) in changing else size
            for index, shape in enumerate(batch.shapes())
            for dimension, size in enumerate(shape)
        )
        return training, leaves_out, batch.structure(), fixed

    def _add(self, new: GuardedVariant, key: Hashable) -> None:
        if sum(map(len, self._variants.values())) >= _KEPT_VARIANTS:
            max(self._variants.values(), key=len).pop(0)
        self._variants.setdefault(key, []).append((new.guard, new.variant))
        self.planned += 1

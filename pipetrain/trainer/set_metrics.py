"""The metrics of `log.metrics` that the graph does not compute: each batch's scores go to rank 0 for torchmetrics."""

import math
from collections.abc import Sequence

import torch

from pipetrain.config.metric_names import Asked
from pipetrain.distributed.exchange import all_gather_json, gather_tensors
from pipetrain.distributed.world import World
from pipetrain.ir.program import BoundMicrobatch
from pipetrain.metrics.scores import made_up, predictions_and_targets
from pipetrain.metrics.torch_metrics import TorchMetrics
from pipetrain.runtime.executor import Fetched
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import size

_TRIAL_BATCHES = 8  # some metrics need several samples
_MOST_BYTES = 2 << 30  # of one batch's scores


class SetMetrics:
    """Collective, as are its methods. `example` is an evaluation microbatch, of which a batch has `microbatches`."""

    def __init__(
        self, asked: Asked, example: BoundMicrobatch, microbatches: int, class_names: Sequence[str], world: World
    ) -> None:
        spec, self._world = example.variant.fetched, world
        assert spec is not None
        if (needed := 4 * microbatches * math.prod(spec.examples["scores"][0])) > _MOST_BYTES:
            raise RefusedError(
                f"log.metrics: {', '.join(asked)} would need {size(needed)} of scores for each batch, over the limit "
                f"of {size(_MOST_BYTES)}. Lower train.batch_size, or use perplexity or accuracy, which need none."
            )
        self._metrics, refusal = None, None
        try:
            if world.rank == 0:
                world.activity, generator = "trying the metrics", torch.Generator().manual_seed(0)
                trial = (made_up(spec, generator) for _ in range(_TRIAL_BATCHES))
                pairs = [predictions_and_targets(spec, tensors, example.values) for tensors in trial]
                self._metrics = TorchMetrics(asked, spec.problem, pairs, class_names)
        except RefusedError as error:
            refusal = str(error)
        own = refusal, self._metrics and self._metrics.higher_is_better
        refusal, self.higher_is_better = all_gather_json(own, world.control)[0]
        if refusal:
            raise RefusedError(refusal)

    def take(self, fetched: Sequence[Fetched]) -> None:
        own: dict[str, torch.Tensor] = {}
        for bound, tensors in fetched if self._world.coordinate["tp"] == 0 else ():
            assert bound.variant.fetched is not None
            pair = predictions_and_targets(bound.variant.fetched, tensors, bound.values)
            own |= {f"predictions {bound.index}": pair[0], f"targets {bound.index}": pair[1]}
        found = gather_tensors(own, self._world.control)
        for index in sorted({int(name.split()[1]) for name in found}):
            assert self._metrics is not None
            self._metrics.update(found[f"predictions {index}"], found[f"targets {index}"])

    def compute(self) -> dict[str, float]:
        return all_gather_json(self._metrics and self._metrics.compute(), self._world.control)[0]

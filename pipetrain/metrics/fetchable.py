"""Refuses an evaluation that has nothing fit to fetch, whether a graph or eager stages run it."""

from collections.abc import Mapping, Sequence

from pipetrain.ir.fetch import MOST_CLASSES
from pipetrain.metrics.predictions import OUTPUT
from pipetrain.utils.errors import RefusedError


def no_scores() -> RefusedError:
    return RefusedError(
        "log.metrics needs the model's predictions and their targets, but its loss has no single cross-entropy or "
        "regression loss. Return the predictions as `logits` beside the loss, and name the batch's targets in "
        "loss.target_key."
    )


def no_rows() -> RefusedError:
    return RefusedError(
        "predict found nothing with a row for each sample: the model returns no such tensor, and its loss has no "
        "single cross-entropy or regression loss over the samples in their order. Return the predictions beside "
        "the loss, as in {'loss': loss, 'logits': logits}. If the samples are not the first dimension, or "
        "data.collate drops or joins them, set train.microbatch_size=1."
    )


def check_predictions(shapes: Mapping[str, Sequence[int]], *, has_tokens: bool) -> None:
    """`shapes` are those of the tensors that `predict` would fetch."""
    if not shapes:
        raise no_rows()
    if has_tokens and len(logits := shapes.get(f"{OUTPUT}logits", ())) == 3 and logits[2] > MOST_CLASSES:
        raise RefusedError(
            "predict would write a score for each token at each position. Give the samples labels, such as their "
            "input_ids, and it writes the likeliest tokens instead."
        )

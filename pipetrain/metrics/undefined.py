"""Two built-in metrics for which torchmetrics makes up a figure when a class is absent or is never predicted."""

import torch
from torch import Tensor


def area_under(curves: tuple[Tensor | list[Tensor], ...]) -> Tensor:
    """From a `ROC`: the mean area of the classes that some samples are in and some are not. NaN if there is none."""
    pairs = zip(*([rates] if isinstance(rates, Tensor) else rates for rates in curves[:2]))
    areas = [float(torch.trapezoid(true, false)) for false, true in pairs if false[-1] and true[-1]]
    return torch.tensor(areas, dtype=torch.float64).mean()


def matthews(counts: Tensor) -> Tensor:
    """From a `ConfusionMatrix`. As in scikit-learn, it is 0 if the labels or the predictions never vary."""
    counts = (counts.sum(0) if counts.dim() == 3 else counts).double()
    true, predicted, total = counts.sum(1), counts.sum(0), counts.sum()
    spread = (total**2 - true @ true) * (total**2 - predicted @ predicted)
    return (counts.trace() * total - true @ predicted) / spread.sqrt() if spread else spread

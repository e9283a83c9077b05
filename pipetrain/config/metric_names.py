"""The metrics that `log.metrics` asks for, and the built-in names."""

import re
from typing import Any

from pipetrain.config.schema import Config, Target
from pipetrain.config.typed import SettingError
from pipetrain.utils.errors import suggest

Asked = dict[str, str | Target]  # the name to record, with a built-in name or a torchmetrics `_target_`

_AVERAGED = {"f1": "F1Score", "precision": "Precision", "recall": "Recall"}
# Each with its class in torchmetrics, and that class's arguments.
OF_CLASSES: dict[str, tuple[str, dict[str, Any]]] = {
    "accuracy": ("ExactMatch", {}),
    **{name: (kind, {}) for name, kind in _AVERAGED.items()},
    **{
        f"{name}_{average}": (kind, {"average": average})
        for name, kind in _AVERAGED.items()
        for average in ("macro", "micro", "weighted")
    },
    "auroc": ("ROC", {}),
    "average_precision": ("AveragePrecision", {}),
    "mcc": ("ConfusionMatrix", {}),
}
OF_VALUES: dict[str, tuple[str, dict[str, Any]]] = {
    "mse": ("MeanSquaredError", {}),
    "rmse": ("MeanSquaredError", {"squared": False}),
    "mae": ("MeanAbsoluteError", {}),
    "r2": ("R2Score", {}),
    "pearson": ("PearsonCorrCoef", {}),
    "spearman": ("SpearmanCorrCoef", {}),
}
BUILT_IN = (*OF_CLASSES, "perplexity", *OF_VALUES)
_OTHER_NAMES = {"acc": "accuracy", "ppl": "perplexity", "auc": "auroc", "roc_auc": "auroc", "matthews_corrcoef": "mcc"}


def asked_metrics(config: Config) -> Asked:
    """Refuses a name that is not built in. A classifier's accuracy is asked for where the loss does not show one."""
    given = config.log.metrics
    pairs = given.items() if isinstance(given, dict) else ((name.strip().lower(), name) for name in given)
    asked = {name: _checked(name, metric, config) for name, metric in pairs}
    labels_parts = config.model.kind == "hf" and config.model.task in ("token_classification", "multi_label")
    return ({"accuracy": "accuracy"} if labels_parts and config.objective.kind == "model" else {}) | asked


def _checked(name: str, metric: str | Target, config: Config) -> str | Target:
    if name in ("loss", *config.log.outputs):
        raise SettingError("log.metrics", f"eval_{name} is recorded already. Give the metric another name.")
    if isinstance(metric, dict):
        if not isinstance(target := metric.get("_target_"), str):
            example = "{_target_: torchmetrics.classification.BinaryF1Score}"
            raise SettingError(f"log.metrics.{name}._target_", f"it is missing. Write, for example, {example}.")
        # torchmetrics' own would need all the logits.
        return "perplexity" if re.fullmatch(r"torchmetrics(\.\w+)*\.Perplexity", target) else metric
    if (built_in := metric.strip().lower()) not in BUILT_IN:
        nearest = suggest(_OTHER_NAMES.get(built_in, built_in.removeprefix("eval_")), BUILT_IN)
        raise SettingError(
            "log.metrics",
            f"there is no metric {metric!r}.{nearest} The built-in ones are {', '.join(BUILT_IN)}. For another, write "
            "{NAME: {_target_: torchmetrics.CLASS}}.",
        )
    return built_in

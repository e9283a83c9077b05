"""A picture of a run's loss, learning rate, loss scale and throughput."""

import io
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pipetrain.report.metrics_file import Line, is_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "pipetrain",  # the same run gives the same file
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.titley": 1.06,  # above an axis's exponent; finding the place automatically is slow
}


def draw_curves(lines: Iterable[Line], image_format: str = "svg") -> bytes:
    """Imports matplotlib, which is slow, so call it when the steps are done."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it reports on its font cache and its config folder
    with warnings.catch_warnings(action="ignore"):
        import matplotlib

        with matplotlib.rc_context(_STYLE):
            image = io.BytesIO()
            _figure(lines).savefig(image, format=image_format, metadata={"Date": None})
    return image.getvalue()


def _figure(lines: Iterable[Line]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    series: dict[str, dict[int, float]] = defaultdict(dict)
    for line in lines:
        for name in ("loss", "eval_loss", "lr", "loss_scale", "tokens_per_second", "samples_per_second"):
            if is_number(line.get(name)) and is_number(line["step"]) and (name != "loss_scale" or line[name] > 0):
                series[name][line["step"]] = line[name]
    unit = "tokens" if any(series["tokens_per_second"].values()) else "samples"
    panels: dict[str, dict[str, str | None]] = {
        "Loss": {"loss": "training", "eval_loss": "evaluation"},
        "Learning rate": {"lr": None},
        "Loss scale": {"loss_scale": None},
        f"Throughput, {unit} per second": {f"{unit}_per_second": None},
    }
    figure = Figure(figsize=(10, 6))
    margins = {"left": 0.08, "right": 0.98, "top": 0.92, "bottom": 0.08, "hspace": 0.3}
    grid = figure.subplots(2, 2, sharex=True, gridspec_kw=margins)
    for axes, (title, curves) in zip(grid.flat, panels.items()):
        axes.set_title(title, loc="left", fontweight="bold")
        for name, label in curves.items():
            if points := series[name]:
                has_dots = len(points) == 1 or (name == "eval_loss" and len(points) <= 50)
                axes.plot(list(points), list(points.values()), "o-" if has_dots else "-", label=label, gid=name)
    (loss, rate), (scale, throughput) = grid
    if series["eval_loss"]:
        loss.legend(loc="upper right", frameon=False)
    scale.set_yscale("log", base=2)
    scale.yaxis.set_major_formatter("{x:,.7g}")
    for axes in (rate, throughput):
        axes.axhline(0, linewidth=0)  # so that the axis reaches 0
    for axes in (scale, throughput):
        axes.set_xlabel("step")
    loss.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    return figure

"""Pictures of metrics over the steps: of one run, or of several side by side."""

import io
import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pipetrain.report.metrics_file import Line, is_number
from pipetrain.utils.phases import phase
from pipetrain.utils.run_log import plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Series = Mapping[str, Mapping[int, float | None]]  # for each metric, its value at each step; None if not finite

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
_OF_A_STEP = ("loss", "grad_norm", "lr", "loss_scale", "tokens_per_second", "samples_per_second")
_COMPARISON = "pipetrain runs"  # as a picture's title, by which it is told from a user's
_COLOURS = 10  # any further runs are grey
_COLUMNS = 3
_WIDTH, _ROW_HEIGHT, _LEGEND_LINE = 10, 3, 0.2  # inches
_LONGEST_LABEL = 150
_MOST_DOTS = 50
_MAY_EXPLODE = ("loss", "eval_loss", "eval_perplexity", "grad_norm")
_LOG_SPAN = 100  # their axis is logarithmic where the values are further apart than this factor


class _Curve(NamedTuple):
    name: str
    points: Mapping[int, float | None]
    colour: str
    label: str | None = None


def series_of(lines: Iterable[Line]) -> Series:
    """Of the metrics that are drawn."""
    series: dict[str, dict[int, float | None]] = defaultdict(dict)
    for line in (line for line in lines if is_number(line["step"])):
        for name, value in line.items():
            if (name in _OF_A_STEP or name.startswith("eval_")) and (value is None or is_number(value)):
                series[name][line["step"]] = value
    return dict(series)


def draw_curves(lines: Iterable[Line]) -> bytes:
    """Imports matplotlib, which is slow, so call it when the steps are done."""
    series = series_of(lines)
    titles = _titles([series]) | {"loss_scale": "Loss scale"}
    panels = {title: [_Curve(name, series.get(name, {}), "C0")] for name, title in titles.items()}
    if evaluation := panels.pop(titles.get("eval_loss", ""), None):
        training = panels["Loss"][0]._replace(label="training")
        panels["Loss"] = [training, evaluation[0]._replace(colour="C1", label="evaluation")]
    return _draw(panels, {}, None)


def draw_comparison(runs: Mapping[str, Series]) -> bytes:
    """`runs` are under their labels, best first."""
    runs = {label: series for label, series in runs.items() if series}
    colours = [f"C{index}" if index < _COLOURS else "0.8" for index in range(len(runs))]
    panels = {
        title: [_Curve(name, series.get(name, {}), colour) for series, colour in zip(runs.values(), colours)][::-1]
        for name, title in _titles([*runs.values()]).items()
    }
    labels = [*runs][:_COLOURS] + [f"{len(runs) - _COLOURS} more"] * (len(runs) > _COLOURS)
    return _draw(panels, dict(zip(colours, labels)), _COMPARISON)


def is_comparison(path: Path) -> bool:
    with open(path, "rb") as file:
        return f"<dc:title>{_COMPARISON}</dc:title>".encode() in file.read(2000)


def _titles(runs: Sequence[Series]) -> dict[str, str]:
    """Of the panels, by their metrics. Each of an evaluation's has its own, as their scales differ."""
    evaluated = [name for series in runs for name in series if name.startswith("eval_")]
    unit = "tokens" if all(any(series.get("tokens_per_second", {}).values()) for series in runs) else "samples"
    return {
        "loss": "Loss",
        **{name: f"Evaluation {plain(name.removeprefix('eval_'))}" for name in evaluated},
        "grad_norm": "Gradient norm",
        "lr": "Learning rate",
        f"{unit}_per_second": f"Throughput, {unit} per second",
    }


def _draw(panels: Mapping[str, list[_Curve]], legend: Mapping[str, str], title: str | None) -> bytes:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it reports on its font cache and its config folder
    with phase("drawing the curves"), warnings.catch_warnings(action="ignore"):
        import matplotlib

        with matplotlib.rc_context(_STYLE):
            image, metadata = io.BytesIO(), {"Date": None} | ({"Title": title} if title else {})
            _figure(panels, legend).savefig(image, format="svg", metadata=metadata)
    return image.getvalue()


def _figure(panels: Mapping[str, list[_Curve]], legend: Mapping[str, str]) -> "Figure":
    """`legend` gives each colour's label."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    columns = 2 if len(panels) == 4 else _COLUMNS
    rows, below = math.ceil(len(panels) / columns), _LEGEND_LINE * len(legend)
    height = _ROW_HEIGHT * rows + below
    figure = Figure(figsize=(_WIDTH, height))
    margins = {"left": 0.07, "right": 0.98, "top": 1 - 0.45 / height, "bottom": (0.55 + below) / height}
    grid = figure.add_gridspec(rows, columns, hspace=0.45, wspace=0.33, **margins)
    first = None
    for index, (title, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[index], sharex=first)
        first = first or axes
        axes.set_title(title, loc="left", fontweight="bold", fontsize=9)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        _plot(axes, curves, width=1.0 if legend else 1.5)
    if legend:
        handles = [Line2D([], [], color=colour) for colour in legend]
        drawn = figure.legend(handles, [*legend], loc="lower left", frameon=False, fontsize=8)
        for text, label in zip(drawn.get_texts(), map(plain, legend.values())):  # it would drop a label such as _a
            text.set_text(label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}...")
    return figure


def _plot(axes: "Axes", curves: list[_Curve], width: float) -> None:
    values, name = list[float](), curves[0].name
    for curve in curves:
        points = {step: at for step, at in curve.points.items() if at is not None and (name != "loss_scale" or at > 0)}
        if points:
            has_dots = len(points) == 1 or (curve.name.startswith("eval_") and len(points) <= _MOST_DOTS)
            (line,) = axes.plot([*points], [*points.values()], "o-" if has_dots else "-", label=curve.label)
            line.set(color=curve.colour, gid=curve.name, linewidth=width, markersize=4)
            values += points.values()
    if values and any(curve.label for curve in curves):
        axes.legend(loc="upper right", frameon=False)
    if name == "loss_scale":
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:,.7g}")
    elif name == "lr" or name.endswith("_per_second"):
        axes.axhline(0, linewidth=0)  # so that the axis reaches 0
    elif name in _MAY_EXPLODE and values and 1e-100 < min(values) < max(values) / _LOG_SPAN < 1e100:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # the default is in math text, which is off
        axes.yaxis.set_minor_formatter("")

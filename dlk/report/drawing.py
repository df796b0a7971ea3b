"""A figure's panels, drawn by matplotlib for one column of a paper."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dlk.errors import printable
from dlk.extras import require
from dlk.report.columns import magnitude, spans_decades
from dlk.report.figure import Panel, Series
from dlk.report.wording import value_text

SUFFIXES = (".pdf", ".svg", ".png")
_INCHES_WIDE, _PANEL_INCHES, _LEGEND_ROW_INCHES, _LEGEND_LETTERS = 3.25, 2.1, 0.15, 46
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # TrueType: publishers refuse Type 3
    "text.parse_math": False,  # users' dollar signs stay text
    "savefig.dpi": 300,
}
# The lengths share no factor, so in grey no two of 40 lines have the same dashes and marker.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (8, 2)))
_MARKERS = "os^DvPX*"


def draw(panels: Sequence[Panel], suffix: str) -> bytes:
    """The content of a file with this suffix. A label has one look in all the panels."""
    matplotlib = require("matplotlib", "dlk plot")
    from matplotlib.figure import Figure

    every = [series for panel in panels for series in panel.series]
    styled = dict.fromkeys(s.label for s in every if s.kind in ("curve", "line", "points"))
    looks = {label: index for index, label in enumerate(styled)}
    labels = {s.label: textwrap.fill(printable(s.label), _LEGEND_LETTERS) for s in every if s.label}
    columns = 2 if all(len(label) < _LEGEND_LETTERS // 2 - 3 for label in labels) else 1
    rows = -(-sum(text.count("\n") + 1 for text in labels.values()) // columns)
    size = _INCHES_WIDE, _PANEL_INCHES * len(panels) + _LEGEND_ROW_INCHES * rows
    with matplotlib.rc_context(_STYLE):
        figure, handles = Figure(size, layout="constrained"), {}
        for panel, (axes,) in zip(panels, figure.subplots(len(panels), squeeze=False), strict=True):
            place = _set_axes(axes, panel)
            for series in panel.series:
                handles[series.label] = _draw_series(
                    axes, series, place, looks.get(series.label, 0)
                )
            if panel.series[0].kind == "curve":
                _magnify(axes, panel, looks)
        if labels:
            keys, texts = [handles[label] for label in labels], list(labels.values())
            style = {"frameon": False, "ncols": columns, "handlelength": 3.2}
            figure.legend(keys, texts, loc="outside lower center", **style)
        figure.savefig(file := io.BytesIO(), format=suffix[1:])
    return file.getvalue()


def _set_axes(axes: Any, panel: Panel) -> Callable[[Any], Any]:
    """Label and scale a panel's axes, and return what places a value along x."""
    axes.set(title=printable(panel.title), xlabel=printable(panel.x), ylabel=printable(panel.y))
    if spans_decades(means := [stat.mean for series in panel.series for stat in series.y]):
        _set_log(axes, "y", means)
    values = [value for series in panel.series for value in series.x]
    numbers = sorted({number for number in map(magnitude, values) if number is not None})
    if None in map(magnitude, values):
        texts = list(dict.fromkeys(map(value_text, values)))
        slant = {"rotation": 30, "ha": "right"} if sum(map(len, texts)) > 30 else {}
        axes.set_xticks(range(len(texts)), [printable(text)[:40] for text in texts], **slant)
        axes.set_xlim(-0.5, len(texts) - 0.5)
        return lambda value: texts.index(value_text(value))
    kind = panel.series[0].kind
    if kind != "curve" and 0 < 8 * numbers[0] <= numbers[-1]:
        _set_log(axes, "x", numbers)
        if kind == "line" and len(numbers) <= 5:
            axes.set_xticks(numbers)
    else:
        axes.locator_params("x", nbins=5, integer=all(x == int(x) for x in numbers))
    return magnitude


def _set_log(axes: Any, name: str, numbers: Sequence[float]) -> None:
    """Make an axis logarithmic, with plain labels, of which a short one also has several."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    axis.set_major_locator(LogLocator(subs=(1, 3) if max(numbers) < 500 * min(numbers) else (1,)))
    axis.set_major_formatter(lambda number, _: f"{number:g}")
    axis.set_minor_formatter(NullFormatter())


def _magnify(axes: Any, panel: Panel, looks: dict[str, int]) -> None:
    """Repeat the curves' second halves in an inset, if the steep start presses them together."""
    halves = [replace(s, x=s.x[len(s.x) // 2 :], y=s.y[len(s.y) // 2 :]) for s in panel.series]
    late = [y.mean + side * (y.sd or 0) for each in halves for y in each.y for side in (-1, 1)]
    low, high = axes.get_ylim()
    if halves[1:] and axes.get_yscale() == "linear" and 5 * (max(late) - min(late)) < high - low:
        inset = axes.inset_axes([0.52, 0.52 if max(late) < (low + high) / 2 else 0.14, 0.46, 0.46])
        inset.tick_params(labelsize=7, length=2, pad=1)
        inset.locator_params(nbins=3, integer=True, min_n_ticks=3)
        for series in halves:
            _draw_series(inset, series, magnitude, looks[series.label])


def _draw_series(axes: Any, series: Series, place: Callable[[Any], Any], look: int) -> Any:
    """Draw a series in the figure's `look`-th style, and return its key for the legend."""
    import numpy as np

    x, y = np.array([*map(place, series.x)]), np.array([stat.mean for stat in series.y])
    if marker := {"faint": "o", "crosses": "x"}.get(series.kind):
        return axes.plot(x, y, marker, color="0.55", fillstyle="none", markersize=3, zorder=1)[0]
    if series.kind == "front":
        return axes.step(x, y, where="post", color="0.4", linewidth=0.8, zorder=1)[0]
    order = x.argsort(kind="stable")
    x, y, sd = x[order], y[order], np.array([stat.sd or 0 for stat in series.y])[order]
    is_joined = series.kind != "points" and None not in map(magnitude, series.x)
    colour, dashes, symbol = (each[look % len(each)] for each in (_COLOURS, _DASHES, _MARKERS))
    style = {"color": colour, "marker": symbol, "linestyle": dashes if is_joined else "none"}
    if series.kind == "curve":
        # On a log axis, a band that reaches zero would fill all that lies below it.
        low = np.where(y > sd, y - sd, y / 4) if axes.get_yscale() == "log" else y - sd
        axes.fill_between(x, low, y + sd, color=colour, alpha=0.15, linewidth=0)
        every = max(1, len(x) // 4)  # staggered, so that close curves do not hide their markers
        return axes.plot(x, y, markevery=(look % every, every), **style)[0]
    axes.errorbar(x, y, sd, fmt="none", ecolor=colour, elinewidth=0.7)
    return axes.plot(x, y, **style)[0]

"""The report's charts, as Plotly figures. They are plain data: the browser does the drawing."""

from html import escape
from itertools import cycle, pairwise
from typing import Any

from stream_pv.report import wording
from stream_pv.report.numbers import Control, Report

Figure = dict[str, Any]

INK, MUTED, GRID = "#1c2433", "#667085", "#e9ecf2"
NEGATIVE, POSITIVE = "#3b6fd4", "#e0702f"
MODEL_COLOURS = ("#3b6fd4", "#12a187", "#9a5bd0", "#d4a017", "#d1497b", "#5aa9d6", "#7d8a2e")

_SHARE = {"tickformat": ".3~%", "hoverformat": ".3~%"}
_UNIT = {**_SHARE, "range": [-0.015, 1.015]}


def charts(report: Report) -> dict[str, Figure]:
    """Every chart that has data, by the id of its place on the page."""
    figures: dict[str, Figure] = {}
    if report.hull is not None:
        figures |= {"roc": _roc(report), "precision": _precision_recall(report)}
    for index, (name, model) in enumerate(report.models.items()):
        if model.distinct_scores:
            figures[f"scores-{index}"] = _scores(report, name)
    for rate, control in report.control.items():
        if control.rate:
            figures[f"history-{rate}"] = _history(rate, control, report.x_is_time)
        if control.p_values:
            figures[f"p-values-{rate}"] = _p_values(rate, control)
    return figures


def _roc(report: Report) -> Figure:
    hull = report.hull or []
    traces = [
        _line(None, [0, 1], [0, 1], "#c5cbd6", dash="dot", width=1),
        *_model_lines(report, "fpr", "tpr"),
        _line("convex hull", [p.fpr for p in hull], [p.tpr for p in hull], INK, "dash", 1.2),
        _achieved(report.decisions.fpr, report.decisions.tpr),
    ]
    return _figure(traces, ("False-positive rate", _UNIT), ("True-positive rate", _UNIT))


def _precision_recall(report: Report) -> Figure:
    traces = [
        *_model_lines(report, "tpr", "precision", shape="vh"),
        _achieved(report.decisions.recall, report.decisions.precision),
    ]
    return _figure(traces, ("Recall", _UNIT), ("Precision", _UNIT))


def _model_lines(report: Report, x: str, y: str, shape: str = "linear") -> list[Figure]:
    traces = []
    for (name, model), colour in zip(report.models.items(), cycle(MODEL_COLOURS), strict=False):
        if curve := model.curve:
            xs, ys = getattr(curve, x), list(getattr(curve, y))
            if y == "precision":
                # Rejecting nothing has no precision, so the first step reaches back to the axis.
                ys[0] = ys[1]
            trace = _line(name, xs, ys, colour, shape=shape)
            hover = "%{x}, %{y}<br>threshold %{customdata}"
            traces.append(trace | {"customdata": curve.threshold, "hovertemplate": hover})
    return traces


def _achieved(x: float | None, y: float | None) -> Figure:
    marker = {"size": 12, "color": POSITIVE, "line": {"color": "white", "width": 2}}
    return {"name": "as decided", "x": [x], "y": [y], "mode": "markers", "marker": marker}


def _scores(report: Report, name: str) -> Figure:
    model = report.models[name]
    bins = model.distribution
    gaps = [abs(a - b) for a, b in pairwise(bins.score)]
    # Left to Plotly, two scores that nearly coincide would make every bar a hair.
    width = max(0.92 * min(gaps), sum(gaps) / 100) if gaps else None
    traces = [
        _bars(label, bins.score, shares, colour) | {"opacity": 0.65, "width": width}
        for label, total, shares, colour in (
            ("negatives", model.negatives, bins.negatives, NEGATIVE),
            ("positives", model.positives, bins.positives, POSITIVE),
        )
        if total
    ]
    top = 1.05 * max(share for share in bins.negatives + bins.positives if share >= 0)
    for threshold in report.thresholds:
        if threshold.model == name:
            label = f"{threshold.decision} from {wording.score(threshold.score)}"
            dash = "dash" if threshold.decision == "reject" else "dot"
            traces.append(_line(label, [threshold.score] * 2, [0, top], INK, dash, 1.5))
    return _figure(traces, ("Score", {"showgrid": False}), ("Share of the class", _SHARE))


def _history(rate: str, control: Control, x_is_time: bool) -> Figure:
    x = [1000 * second for second in control.x] if x_is_time else control.x
    low, high = (
        [min(1, max(0, control.target + z * error)) for error in control.standard_error]
        for z in (-1.96, 1.96)
    )
    band = {"fill": "toself", "fillcolor": "rgba(102,112,133,0.14)", "hoverinfo": "skip"}
    achieved = _line("achieved", x, control.rate, POSITIVE if rate == "fnr" else NEGATIVE)
    traces = [
        _line("sampling noise (95%)", x + x[::-1], high + low[::-1], MUTED, width=0) | band,
        achieved | {"mode": "lines+markers", "marker": {"size": 5}},
    ]
    figure = _figure(
        traces,
        ("Time (UTC)", {"type": "date"}) if x_is_time else ("Event", {"tickformat": ","}),
        (rate.upper(), {**_SHARE, "rangemode": "tozero"}),
    )
    figure["layout"]["shapes"] = [_level("target", control.target)]
    return figure


def _p_values(rate: str, control: Control) -> Figure:
    bins = len(control.p_values)
    name, colour = ("p1 of positives", POSITIVE) if rate == "fnr" else ("p0 of negatives", NEGATIVE)
    bars = _bars(name, [(bin + 0.5) / bins for bin in range(bins)], control.p_values, colour)
    figure = _figure([bars], ("p-value", {"range": [0, 1], "showgrid": False}), ("Share", _SHARE))
    figure["layout"]["shapes"] = [_level("calibrated", 1 / bins)]
    return figure


def _level(name: str, y: float) -> Figure:
    across = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y}
    line = {"color": INK, "dash": "dash", "width": 1.5}
    return across | {"name": name, "showlegend": True, "line": line}


def _line(
    name: str | None,
    x: list[float],
    y: list[float],
    colour: str,
    dash: str = "solid",
    width: float = 2.2,
    shape: str = "linear",
) -> Figure:
    line = {"color": colour, "dash": dash, "width": width, "shape": shape}
    # Plotly reads a few HTML tags in names, links among them.
    text = escape(name or "", quote=False)
    return {"name": text, "showlegend": bool(name), "x": x, "y": y, "mode": "lines", "line": line}


def _bars(name: str, x: list[float], y: list[float], colour: str) -> Figure:
    return {"type": "bar", "name": name, "x": x, "y": y, "marker": {"color": colour}}


def _figure(traces: list[Figure], x: tuple[str, Figure], y: tuple[str, Figure]) -> Figure:
    def axis(title: str, options: Figure) -> Figure:
        style = {"gridcolor": GRID, "zeroline": False, "ticklabelstandoff": 5, "automargin": True}
        return {"title": {"text": title, "standoff": 10}, **style, **options}

    layout = {
        "xaxis": axis(*x),
        "yaxis": axis(*y),
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": MUTED},
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "showlegend": True,
        "barmode": "overlay",
        "bargap": 0.08,
    }
    return {"data": traces, "layout": layout}

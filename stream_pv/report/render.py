"""A report as strict JSON, or as one HTML page that needs no network."""

from functools import cache
from typing import TYPE_CHECKING

import msgspec

from stream_pv.report.charts import MODEL_COLOURS, charts
from stream_pv.report.numbers import Report

if TYPE_CHECKING:
    from jinja2 import Template

UNDEFINED = "undefined"


def render_json(report: Report) -> bytes:
    """Whatever is undefined or infinite is null."""
    return msgspec.json.encode(report)


def render_html(report: Report) -> str:
    figures = charts(report)
    # Inside a script element, only "<" can end the data early.
    data = msgspec.json.encode(figures).decode().replace("<", "\\u003c")
    return _template().render(report=report, figures=figures, figures_json=data)


@cache
def _template() -> "Template":
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    environment = Environment(
        loader=PackageLoader("stream_pv.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _percent, "number": _number, "amount": _amount}
    constants = {"plotly": get_plotlyjs(), "colours": MODEL_COLOURS}
    return environment.get_template("page.html", globals=constants)


def _percent(share: float | None) -> str:
    if share is None:
        return UNDEFINED
    return f"{100 * share:.3g}%" if share < 0.999 else f"{100 * share:.6g}%"


def _number(value: float | None, format: str = ".4g") -> str:
    return UNDEFINED if value is None else f"{value:{format}}"


def _amount(weight: float) -> str:
    return f"{weight:,.0f}" if weight >= 100 else f"{weight:.3g}"

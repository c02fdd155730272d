"""A report as strict JSON, or as one HTML page that needs no network."""

from functools import cache
from typing import TYPE_CHECKING

import msgspec

from stream_pv.report import wording
from stream_pv.report.charts import MODEL_COLOURS, charts
from stream_pv.report.numbers import Report

if TYPE_CHECKING:
    from jinja2 import Template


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
    for write in (wording.percent, wording.area, wording.amount, wording.score):
        environment.filters[write.__name__] = write
    constants = {"plotly": get_plotlyjs(), "colours": MODEL_COLOURS}
    return environment.get_template("page.html", globals=constants)

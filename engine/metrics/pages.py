"""Helpers that the HTML reports share: template rendering, colours and embedded charts."""

import io
from base64 import b64encode
from typing import Any

import jinja2
from matplotlib.axes import Axes

from mocofast.base.outputs import Output

COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#000000", "#44aa99", "#777777"),
)


def write_page(template: str, output: Output, **values: Any) -> None:
    templates = jinja2.PackageLoader("mocofast", "pages")
    environment = jinja2.Environment(loader=templates, autoescape=True, trim_blocks=True)
    with output.write("html") as file:
        page = environment.get_template(template).render(values)
        file.write(page.encode(errors="backslashreplace"))


def embedded(axes: Axes) -> str:
    """Apply the reports' style to a chart, and return its figure as base64-encoded SVG."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    svg, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return b64encode(svg.getvalue()).decode()

"""The Matplotlib style and layout that all figures share. A serving process must not import this module."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from math import ceil
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

PANEL_WIDTH_INCHES, PANEL_HEIGHT_INCHES = 4.4, 3.2
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply `RC_PARAMS` while figures are created and rendered. Mathtext is off, because names can contain "$"."""
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # The HTML has the same names as text.
        yield


def create_panels(panel_count: int, max_columns: int = 2) -> tuple[Figure, list[Axes]]:
    """Create a figure with `panel_count` axes in row-major order, at most `columns` per row."""
    column_count = min(max_columns, panel_count)
    row_count = ceil(panel_count / column_count)
    scale = 1.4 if panel_count == 1 else 1
    size = (PANEL_WIDTH_INCHES * column_count * scale, PANEL_HEIGHT_INCHES * row_count * scale**0.5)
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def format_log_ticks(axis: Axis) -> None:
    """Label the logarithmic `axis` with plain numbers. The default labels need mathtext, which is disabled."""
    axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(NullFormatter())


def render_png(figure: Figure) -> bytes:
    """Render `figure` as a PNG image."""
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return buffer.getvalue()

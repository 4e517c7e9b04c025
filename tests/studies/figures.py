"""Helpers that build a report's Matplotlib figures and read back the data that they show."""

import numpy as np

from deltamodels.studies.kinds import get_study_kind
from deltamodels.studies.outputs import build_summary
from deltamodels.studies.plotting import use_figure_style
from deltamodels.studies.report import Plot


def build_figures(spec, cells):
    """Return the report's figures for the `cells` of `spec`, by name."""
    with use_figure_style():
        sections = get_study_kind(spec).sections(spec, cells, build_summary(spec, cells, {}))
    return {part.name: part.figure for section in sections for part in section.parts if isinstance(part, Plot)}


def get_legend_labels(figure):
    """Return the labels in the legend of `figure`."""
    return [text.get_text() for text in figure.legends[0].get_texts()]


def assert_line_equal(line, x, y):
    """Assert that `line` connects the points (`x`, `y`)."""
    np.testing.assert_allclose(line.get_xydata().T, [x, y])


def assert_band_equal(band, x, lower, upper):
    """Assert that the `fill_between` polygon `band` spans from `lower` to `upper` at each of `x`, and nowhere else."""
    (path,) = band.get_paths()
    vertex_x, vertex_y = path.vertices.T
    np.testing.assert_array_equal(np.unique(vertex_x), x)
    np.testing.assert_allclose([vertex_y[vertex_x == value].min() for value in x], lower)
    np.testing.assert_allclose([vertex_y[vertex_x == value].max() for value in x], upper)

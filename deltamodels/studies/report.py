"""The parts of a study's report, and their rendering as self-contained HTML and as JSON. Text is never markup."""

import json
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT_FORMAT_VERSION = 1
MAX_FAILURE_ROWS = 20

Summary = Mapping[str, Any]  # The content of summary.json.
Finding = dict[str, Any]  # One JSON object inside it.


@dataclass(frozen=True, slots=True)
class Plot:
    """A figure that is embedded in the report and saved as `name`.png. `name` must not come from user input."""

    name: str
    figure: Figure
    caption: str


@dataclass(frozen=True, slots=True)
class Listing:
    """A table in the report. The caller formats numbers, and None is rendered as a dash."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""


@dataclass(frozen=True, slots=True)
class Section:
    """A heading followed by paragraphs, listings and plots. A section without `parts` is omitted."""

    title: str
    parts: Sequence[str | Listing | Plot]


def truncate_listing(listing: Listing, max_rows: int) -> Listing:
    """Return the first `max_rows` rows of `listing`, with the number of omitted rows appended to its caption."""
    omitted_count = len(listing.rows) - max_rows
    suffix = f" summary.json has {omitted_count:,} more rows." if omitted_count > 0 else ""
    return Listing(listing.header, listing.rows[:max_rows], (listing.caption + suffix).strip())


def write_report(
    title: str, build_sections: Callable[[], Sequence[Section]], summary: Summary, output_directory: Path
) -> list[Path]:
    """Write report.html, report.json and one PNG file per plot to `output_directory`, and return their paths.

    `build_sections` is called under the figure style, unless `summary` has no scored cell.
    """
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from deltamodels.studies.plotting import render_png, use_figure_style

    with use_figure_style():
        sections = list(build_sections()) if summary["cells"] > summary["failed_cells"] else []
        plots = [part for section in sections for part in section.parts if isinstance(part, Plot)]
        images = {f"{plot.name}.png": render_png(plot.figure) for plot in plots}
    sections += [_build_failure_section(summary["failures"]), _build_provenance_section(summary["provenance"])]
    serialized_sections = [
        {"title": section.title, "parts": list(map(_serialize_part, section.parts))}
        for section in sections
        if section.parts
    ]
    environment = Environment(loader=PackageLoader("deltamodels.studies"), autoescape=True, undefined=StrictUndefined)
    html = environment.get_template("report.html").render(
        title=title,
        summary=summary,
        sections=serialized_sections,
        images={file_name: b64encode(image).decode() for file_name, image in images.items()},
        spec=json.dumps(summary["spec"], ensure_ascii=False),
    )
    document = {"format": REPORT_FORMAT_VERSION, "sections": serialized_sections}
    files = {"report.html": html.encode(), "report.json": orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)}
    files |= images
    for file_name, content in files.items():
        (output_directory / file_name).write_bytes(content)
    return [output_directory / file_name for file_name in files]


def _serialize_part(part: str | Listing | Plot) -> dict[str, Any]:
    if isinstance(part, Plot):
        return {"image": f"{part.name}.png", "caption": part.caption}
    return {"text": part} if isinstance(part, str) else asdict(part)


def _build_failure_section(failures: list[Finding]) -> Section:
    failures = sorted(failures, key=lambda failure: -failure["cells"])
    listing = Listing(("reason", "cells"), [(failure["reason"], f"{failure['cells']:,}") for failure in failures])
    note = "These cells are in results.csv with their reason, and are excluded from all findings above."
    return Section("Cells without a score", [note, truncate_listing(listing, MAX_FAILURE_ROWS)] if failures else [])


def _build_provenance_section(provenance: Finding) -> Section:
    tables, versions = provenance["tables"].values(), provenance["versions"]
    paragraphs = []
    for table in tables:
        if "rows" in table:
            features = ", ".join(table["features"])
            paragraphs.append(f"{table['rows']:,} rows of {table['name']} were used, with the features {features}.")
            paragraphs.extend(table["notes"])
    checksums = Listing(("table", "SHA-256"), [(table["name"], table["sha256"]) for table in tables])
    return Section("Provenance", [*paragraphs, checksums, Listing(list(versions), [list(versions.values())])])

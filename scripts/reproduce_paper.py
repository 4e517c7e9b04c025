"""Rerun the factorial study of d'Aquin, Nauer and Lieber (ICCBR 2022) and compare the results with the paper's.

--out receives comparison.md, the figures and one report directory per table. An interrupted run can be resumed.
"""

import json
import shutil
import time
from pathlib import Path
from typing import Any, cast

import click
import pandas as pd

from deltamodels.cli.serve import scheduler_option
from deltamodels.cli.study import DIRECTORY_PATH, workers_option
from deltamodels.studies.factorial.analysis import find_peak_cells, select_scored_cells
from deltamodels.studies.factorial.planning import RESULT_SCHEMA
from deltamodels.studies.factorial.report import draw_best_r2, draw_r2_by_budget, draw_r2_range
from deltamodels.studies.factorial.spec import FactorialSpec
from deltamodels.studies.kinds import read_spec
from deltamodels.studies.plotting import create_panels, render_png, use_figure_style
from scripts.benchmarks.timing import format_table
from scripts.public_data import PAPER_FLIGHT_TABLES, data_option, load_paper_flights
from scripts.reproduction import read_results, run_named_studies

PAPER_DIRECTORY = Path(__file__).parent / "paper"
STUDY_NAMES = ("toyota", "vauxhall", "airfoil", "maths", "portuguese", "economy", "business")
TABLE_3_TEST_SIZES = (0.2, 0.8)

type Summaries = dict[str, dict[str, Any]]
"""The content of summary.json, by study name."""

studies_option = click.option(
    "--table", "study_names", multiple=True, type=click.Choice(STUDY_NAMES), default=STUDY_NAMES, help="Default: all."
)


def read_paper_spec(study_name: str) -> FactorialSpec:
    """Read the spec of `study_name` from scripts/paper/."""
    return cast(FactorialSpec, read_spec(PAPER_DIRECTORY / f"{study_name}.toml"))


def _prepare_table(data_directory: Path, destination: Path, authors_dates: bool) -> None:
    """Write the public table that has the file name of `destination`, preprocessed as in the paper."""
    name = destination.name
    candidates = [data_directory / parent / f"{name}{suffix}" for parent in ("", "paper") for suffix in ("", ".zip")]
    source = next(filter(Path.is_file, candidates), None)
    if source is None:
        raise click.ClickException(f"{name} is not in {data_directory}. See 'Public data' in docs/benchmarks.md.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    if destination.stem in PAPER_FLIGHT_TABLES:
        load_paper_flights(source, authors_dates=authors_dates).to_csv(destination, index=False)
    else:
        shutil.copyfile(source, destination)


def _collect_section(summaries: Summaries, section: str) -> pd.DataFrame:
    return pd.DataFrame([{"table": name, **row} for name, summary in summaries.items() for row in summary[section]])


def _build_table_2(summaries: Summaries) -> pd.DataFrame:
    """Compare the best ntr and nte with the paper's Table 2."""
    published = pd.read_csv(PAPER_DIRECTORY / "table-2.csv", index_col=["table", "method"]).to_dict("index")
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for result in _collect_section(summaries, "best_source_counts").query("method != 'knn'").to_dict("records"):
        key, factor = (result["table"], result["method"]), result["factor"]
        row = rows.setdefault(key, {"table": result["table"], "method": result["method"]})
        for criterion in ("mean", "best"):
            row[f"{factor}, {criterion}"] = f"{published[key][f'{factor}_{criterion}']} → {result[criterion]}"
    return pd.DataFrame(rows.values())


def _build_table_3(summaries: Summaries, restart_cells: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Compare peak R² with the paper's Table 3. Non-empty `restart_cells` adds statistics over the restarts."""
    keys = ["test_size", "table", "method"]
    published = pd.read_csv(PAPER_DIRECTORY / "table-3.csv")
    merged = published.merge(_collect_section(summaries, "peaks"), on=keys, suffixes=("_paper", ""))
    r2 = (100 * merged["r2"]).round(1)
    columns = {"paper": merged["r2_paper"], "ours": r2, "gap": (r2 - merged["r2_paper"]).map("{:+.1f}".format)}
    if restart_cells:
        peaks = {name: {"peaks": find_peak_cells(_select_single_fits(cells))} for name, cells in restart_cells.items()}
        single_fit_r2 = merged[keys].merge(_collect_section(peaks, "peaks"))["r2"]
        scores = {"best": merged["best_r2"], "median": merged["median_r2"], "one fit each": single_fit_r2}
        columns |= {label: (100 * score).round(1) for label, score in scores.items()}
    for label, suffix in (("paper's settings", "_paper"), ("our settings", "")):
        settings = merged[[factor + suffix for factor in ("epochs", "ntr", "nte")]]
        columns[label] = settings.apply(lambda row: " / ".join(f"{value:.0f}" for value in row.dropna()), axis=1)
    return merged[keys].assign(**columns)


def _select_single_fits(cells: pd.DataFrame) -> pd.DataFrame:
    """Select one restart per epochs value, since the paper fits a new network for each."""
    epochs_index = cells["epochs"].rank(method="dense") - 1
    return cells.loc[epochs_index % (cells["restart"].max() + 1) == cells["restart"]]


def _build_retrieval_table(summaries: Summaries) -> pd.DataFrame:
    """Tabulate what the paper omits, at test size 0.2: gain over k-NN, recurring rows and training cost."""
    gains, cost, recurrence = (
        _collect_section(summaries, section).query("test_size == 0.2").groupby("table", sort=False)
        for section in ("gains_over_retrieval", "work", "recurrence")
    )

    def join_values(groups: pd.api.typing.SeriesGroupBy, format_spec: str, scale: int = 1) -> pd.Series:
        return groups.agg(lambda values: " / ".join(format(value * scale, format_spec) for value in values))

    columns = {
        "knn R²": (100 * gains["knn_r2"].first()).round(1),
        "points added": join_values(gains["gain"], "+.1f", 100),
        "% recurring": join_values(recurrence["share"], ".0f", 100),
        "% nearly recurring": join_values(recurrence["nearly_share"], ".0f", 100),
        "R² to reach": (100 * cost["r2"].first()).round(1),
        "epochs": join_values(cost["epochs"], "d"),
        "steps": join_values(cost["steps"], ",.0f"),
        "milliseconds": join_values(cost["seconds"], ",.0f", 1000),
    }
    return pd.DataFrame(columns).reset_index()


def _write_figures(cells: dict[str, pd.DataFrame], output_directory: Path) -> None:
    figures = {
        "figure-1": (draw_r2_range, "test_size", {name: cells[name] for name in cells if name == "economy"}),
        "figure-2": (draw_best_r2, "test_size", cells),
        "figure-3": (draw_r2_range, "epochs", {name: cells[name] for name in cells if name == "toyota"}),
        "figure-4": (draw_best_r2, "epochs", cells),
        "seconds": (draw_r2_by_budget, "seconds", {name: cells[name].query("test_size == 0.2") for name in cells}),
    }
    with use_figure_style():
        for figure_name, (draw_panel, factor, cells_by_panel) in figures.items():
            if not cells_by_panel:
                continue
            figure, axes = create_panels(len(cells_by_panel), max_columns=3)
            for panel, (title, panel_cells) in zip(axes, cells_by_panel.items(), strict=True):
                draw_panel(panel, panel_cells, factor)
                panel.set_title(title)
            figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
            (output_directory / f"paper-{figure_name}.png").write_bytes(render_png(figure))


def _write_comparison(summaries: Summaries, output_directory: Path, *, full_grid: bool) -> None:
    cells = {name: select_scored_cells(read_results(output_directory / name, RESULT_SCHEMA)) for name in summaries}
    if full_grid:
        tables = [_build_table_2(summaries), _build_table_3(summaries, {}), _build_retrieval_table(summaries)]
        _write_figures(cells, output_directory)
    else:
        tables = [_build_table_3(summaries, cells)]
    sections = [format_table(table.columns, table.itertuples(index=False), table.shape[1]) for table in tables]
    (output_directory / "comparison.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


@click.command(help=__doc__)
@data_option
@studies_option
@click.option("--out", "output_directory", type=DIRECTORY_PATH, default="paper-results", show_default=True)
@click.option(
    "--restarts",
    type=click.IntRange(0),
    is_flag=False,
    flag_value=0,
    metavar="[N]",
    help="Reproduce only Table 3, with N restarts. Without N, use one restart per epochs value.",
)
@click.option("--authors-dates", is_flag=True, help="Parse the flight dates as the authors' code does.")
@workers_option
@scheduler_option
def main(
    data_directory: Path,
    study_names: tuple[str, ...],
    output_directory: Path,
    restarts: int | None,
    authors_dates: bool,
    workers: int | None,
    scheduler: str | None,
) -> None:
    start_time, table_directory = time.perf_counter(), output_directory / "tables"
    specs = {name: read_paper_spec(name) for name in study_names}
    for name, spec in specs.items():
        _prepare_table(data_directory, table_directory / spec.table, authors_dates)
        if restarts is not None:
            overrides = {"test_size": TABLE_3_TEST_SIZES, "restarts": restarts or len(spec.epochs)}
            specs[name] = spec.model_copy(update=overrides)
    run_named_studies(specs, output_directory, table_directory, workers, scheduler)
    summaries = {name: json.loads((output_directory / name / "summary.json").read_bytes()) for name in specs}
    _write_comparison(summaries, output_directory, full_grid=restarts is None)
    cell_count, failed_count = (sum(summaries[name][key] for name in specs) for key in ("cells", "failed_cells"))
    seconds = time.perf_counter() - start_time
    click.echo(f"{cell_count:,} cells including knn, {failed_count} failed, {seconds:.0f} s: {output_directory}")


if __name__ == "__main__":
    main()

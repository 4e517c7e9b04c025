"""Reproduce the three figures of Bui's poster and print the statistics behind its seven conclusions."""

import json
import shutil
from pathlib import Path
from typing import Any, cast

import click
import numpy as np
import pandas as pd

from deltamodels.cli.serve import scheduler_option
from deltamodels.cli.study import DIRECTORY_PATH, workers_option
from deltamodels.studies.curves.results import RESULT_SCHEMA, get_condition, select_cells
from deltamodels.studies.curves.spec import CurveSpec
from deltamodels.studies.kinds import parse_spec
from scripts.public_data import data_option
from scripts.reproduction import read_results, run_named_studies

YEAST = {"table": "curves/yeast.csv", "target": "class_protein_localization"}
FRIEDMAN = {"table": "curves/fri_c0_1000_5.tsv.gz", "target": "target", "two_classes": "mean"}
FIGURES: dict[str, dict[str, Any]] = {
    "noise": {**YEAST, "noise": {"distribution": ["normal", "uniform"], "levels": [0, 0.5, 1, 2]}},
    "components": {**FRIEDMAN, "components": [1, 2, 3, 4, 5]},
    "binning": {**YEAST, "binning": {"bins": 10, "features": [0, 2, 4, 6, 8]}},
}


def build_poster_specs(seed_count: int) -> dict[str, CurveSpec]:
    """Build the spec of each figure, with `seed_count` repetitions of five folds."""
    common = {"kind": "learning_curve", "learners": ["linear_svm"], "folds": 5, "seeds": {"min": 1, "max": seed_count}}
    return {name: cast(CurveSpec, parse_spec(common | fields)) for name, fields in FIGURES.items()}


def _summarize_curve(curve: dict[str, Any], cells: pd.DataFrame) -> dict[str, Any]:
    """Summarize `curve`. Roughness is the mean increase of one fold's error between consecutive anchors."""
    errors = cells.pivot(index=["seed", "fold"], columns="anchor", values="test_error").to_numpy()
    violations = [f"{name} {result['anchors']}" for name, result in curve["shape"].items() if result["significant"]]
    return {
        "curve": curve["name"],
        "first error": curve["test_error"][0],
        "last error": curve["test_error"][-1],
        "folds that rise": (np.diff(errors) > 0).any(axis=1).mean(),
        "mean rises": int((np.diff(curve["test_error"]) > 0).sum()),
        "roughness": np.diff(errors).clip(0).mean(),
        "std": errors.std(axis=0, ddof=1).mean(),
        "violations": ", ".join(violations) or "none",
        "better fit": f"{curve['decay']['better'] or 'undecided'} (p = {curve['decay']['p']:.2g})",
    }


def _print_statistics(study_directory: Path) -> None:
    summary = json.loads((study_directory / "summary.json").read_bytes())
    cells = read_results(study_directory, RESULT_SCHEMA)
    tables = [
        pd.DataFrame(_summarize_curve(curve, select_cells(cells, get_condition(curve))) for curve in summary["curves"]),
        pd.DataFrame(summary["comparisons"]).drop(columns="factor"),
        *(pd.DataFrame(result["anchors"]) for result in summary["best_components"]),
    ]
    print(f"\n# {study_directory.name}", *(table.round(4).to_string(index=False) for table in tables), sep="\n\n")


@click.command(help=__doc__)
@data_option
@click.option("--out", "output_directory", default="poster", type=DIRECTORY_PATH, show_default=True)
@click.option("--seeds", default=5, type=click.IntRange(1), show_default=True, help="Repetitions of the five folds.")
@workers_option
@scheduler_option
def main(data_directory: Path, output_directory: Path, seeds: int, workers: int | None, scheduler: str | None) -> None:
    run_named_studies(build_poster_specs(seeds), output_directory, data_directory, workers, scheduler)
    for name in FIGURES:
        shutil.copy(output_directory / name / "curves-1.png", output_directory / f"poster-{name}.png")
        _print_statistics(output_directory / name)


if __name__ == "__main__":
    main()

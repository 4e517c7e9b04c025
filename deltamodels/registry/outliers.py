"""Which outliers a version excludes: those whose value no case edit has accepted."""

from collections.abc import Mapping

from deltamodels.cases.records import align_cell_names
from deltamodels.preprocessing.case_ids import convert_row_to_numbers
from deltamodels.storage.bundle import Bundle
from deltamodels.storage.edit_log import EditLog, find_parsable_columns
from deltamodels.storage.outlier_migration import list_outlier_ids
from deltamodels.storage.repository import ModelDirectory
from deltamodels.tables.columns import Column


def list_unconfirmed_outliers(
    directory: ModelDirectory, target: Column, values_by_id: Mapping[str, float], revision: int
) -> list[str]:
    """Return the ids in `values_by_id`, except those whose last edit up to `revision` has that `target` value.

    Every edit is checked against a prediction or confirmed, so a later training must not exclude its value again.
    """
    if not revision or not values_by_id:
        return list(values_by_id)
    with directory.open_log() as log:
        return [key for key, value in values_by_id.items() if _read_edited_value(log, key, target, revision) != value]


def _read_edited_value(log: EditLog, case_id: str, target: Column, revision: int) -> float | None:
    history = log.get_history(case_id, revision)
    cells = align_cell_names((history[-1].content.cells or {}) if history else {}, [target])
    return float(convert_row_to_numbers(cells, [target])[0, 0]) if find_parsable_columns([target], cells) else None


def locate_outliers(directory: ModelDirectory, version: int) -> dict[str, int]:
    """Return, by id, the stored position of each case that `version` in `directory` excludes until it is edited."""
    bundle = Bundle(directory.get_bundle_path(version))
    positions = {
        case_id: position
        for case_id in list_outlier_ids(bundle)
        if (position := bundle.cases.find_position(case_id)) is not None
    }
    if not positions:
        return {}
    values = {case_id: float(bundle.cases.values[position]) for case_id, position in positions.items()}
    ids = list_unconfirmed_outliers(directory, bundle.schema.target.column, values, bundle.manifest.revision)
    return {case_id: positions[case_id] for case_id in ids}

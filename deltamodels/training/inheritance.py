"""The table and options of a new version. Options that the caller does not override come from the live version."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from deltamodels.errors import CorruptDataError, Diagnostic, InputError, NotFoundError, quote_value
from deltamodels.options import validate_options
from deltamodels.preprocessing.case_ids import get_id_columns
from deltamodels.storage.bundle import Bundle
from deltamodels.storage.filesystem import Home, check_name
from deltamodels.storage.repository import ModelDirectory
from deltamodels.tables.columns import match_name
from deltamodels.tables.loading import load_table
from deltamodels.tables.options import ROLE_FIELDS, FileOptions, merge_options, resolve_column_overrides
from deltamodels.tables.table import Table
from deltamodels.training.file_options import describe_inherited_option, load_with_previous_rules, resolve_layout
from deltamodels.training.options import TrainOptions

FIELD_BY_ROLE = {role: field for field, role in ROLE_FIELDS.items()}


def find_live_bundle(home: Home, name: str) -> Bundle | None:
    """Return the live bundle of the model `name`, or its newest readable one if that is corrupt, or None."""
    directory = ModelDirectory(name, home.models / check_name(name))
    if not directory.exists():
        return None
    # Retraining recovers from a corrupt version, but must still inherit which columns are hidden.
    for version in (directory.read_state().live, *reversed(directory.list_versions())):
        try:
            bundle = Bundle(directory.get_bundle_path(version))
            if bundle.schema:
                return bundle
        except CorruptDataError:
            continue
    return None


def load_version_table(live: Bundle | None, path: Path, overrides: TrainOptions) -> tuple[Table, TrainOptions]:
    """Load the table at `path` with the options of `live` and `overrides` merged. Also return the merged options.

    The file options of `live` describe another file, so they only resolve what this one leaves ambiguous.
    """
    if live is None:
        options = _resolve_options({}, overrides, [])
        return load_table(path, options, options.target), options
    previous_options = _get_live_options(live, overrides)
    layout, names = resolve_layout(path, overrides, live)
    inherited = {field: value for field, value in previous_options.items() if field not in FileOptions.model_fields}
    inherited |= layout
    options = _resolve_options(inherited, overrides, names)
    table = load_with_previous_rules(path, options, names, live)

    # Roles and kinds that the live version inferred are inherited too, where inference on this table differs.
    column_overrides = dict(zip(names, resolve_column_overrides(names, options, options.target), strict=True))
    notes = []
    for previous in live.schema.columns:
        name = match_name(previous.name, table.cells.column_names)
        if not name or previous.role == "target":
            continue
        column, override = table.get_column(name), column_overrides[name]
        prefix = f"Column {quote_value(name)} inherits the live version's"
        if column.role != previous.role and not override.role:
            inherited[FIELD_BY_ROLE[previous.role]].append(name)
            notes.append(Diagnostic(f"{prefix} role: {previous.role}.", code="column_role_inherited"))
        is_reassigned = override.role != previous.role and override.role in ("id", "target")
        if column.kind != previous.kind and not override.kind and previous.role != "ignored" and not is_reassigned:
            inherited["column_kind"][name] = previous.kind
            notes.append(Diagnostic(f"{prefix} kind: {previous.kind}.", code="column_kind_inherited"))
    if notes:
        options = _resolve_options(inherited, overrides, names)
        table = load_with_previous_rules(path, options, names, live)
    notes += [describe_inherited_option(field, value) for field, value in layout.items()]
    return replace(table, notes=(*table.notes, *notes)), options


def load_version_cases(
    name: str, live: Bundle | None, overrides: TrainOptions
) -> tuple[Table, list[str], TrainOptions]:
    """Return the cases of `live` as a table, their ids and the options. `overrides` can change roles, but not kinds."""
    if live is None:
        raise NotFoundError(f"Model {quote_value(name)} does not exist. Provide a table.", code="model_not_found")
    table, ids = live.read_table()
    names = [column.name for column in table.columns]
    options = _resolve_options(_get_live_options(live, overrides), overrides, names)
    columns = []
    for column, override in zip(table.columns, resolve_column_overrides(names, options, options.target), strict=True):
        role = override.role or column.role
        needs_source_data = role != column.role and (column.role == "ignored" or role in ("target", "id"))
        if needs_source_data or override.kind not in (None, column.kind):
            message = f"This change to column {quote_value(column.name)} requires a table instead of the stored cases."
            raise InputError(message, code="table_required")
        columns.append(replace(column, role=role))
    return replace(table, columns=tuple(columns)), ids, options


def _get_live_options(live: Bundle, overrides: TrainOptions) -> dict[str, Any]:
    """Return a copy of the options of `live` that a new version can inherit. `overrides` must not hide its ids."""
    for column in get_id_columns(live.schema.columns):
        if any(match_name(hidden_name, [column.name]) for hidden_name in overrides.hide):
            raise InputError(
                f"Column {quote_value(column.name)} cannot be hidden, because it is the source of the case ids, which "
                "every response includes. Train a model under a different name.",
                code="id_column_not_hideable",
            )
    options = {field: value for field, value in live.manifest.options.items() if field in TrainOptions.model_fields}
    if options["split"].get("table"):  # A test table applies only to the training table that it was passed with.
        del options["split"]
    return deepcopy(options)


def _resolve_options(inherited: dict[str, Any], overrides: TrainOptions, names: list[str]) -> TrainOptions:
    options = merge_options(inherited, overrides, names)
    if "target" not in options:
        raise InputError('"target" (--target) is required for the first version of a model.', code="missing_field")
    return validate_options(TrainOptions, options)

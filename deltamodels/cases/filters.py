"""Masks of the cases that match a `where` filter or a text search."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from deltamodels._typing import BoolArray, Float64Array
from deltamodels.cases.case_base import CaseBase, get_metadata_columns
from deltamodels.cases.edited_case_base import get_column
from deltamodels.errors import CellError, InputError, LimitError, check_unicode, format_suggestion, quote_value
from deltamodels.preprocessing.case_ids import get_id_columns
from deltamodels.preprocessing.encoders import CategoryEncoder, convert_cell_to_number, hash_category
from deltamodels.preprocessing.schema import Schema
from deltamodels.tables.columns import Column, match_name, normalize_key

Condition = dict[str, Any]  # Maps "in" and "not" to lists of values, and "min" and "max" to bounds.

CASE_ID_KEY = "$id"  # The filter key for case ids. "id" is an alias, unless a column with another role has that name.
MAX_FILTER_VALUES = 10_000  # Summed over all columns of a filter.
MAX_SEARCH_WORDS, MAX_SEARCH_LENGTH = 10, 200


def build_filter_mask(schema: Schema, cases: CaseBase, where: Mapping[str, Any]) -> BoolArray:
    """Return a mask of the live `cases` that match `where`. A hidden column of `schema` is reported as unknown."""
    columns = {column.name: column for column in schema.columns if column.role not in ("hidden", "ignored")}
    conditions = {name: _parse_condition(name, raw_condition) for name, raw_condition in where.items()}
    value_count = sum(len(condition.get(key, ())) for condition in conditions.values() for key in ("in", "not"))
    if value_count > MAX_FILTER_VALUES:
        message = f"The filter lists {value_count:,} values; the limit is {MAX_FILTER_VALUES:,}."
        raise LimitError(message, code="filter_too_large")
    mask = cases.live_mask
    for name, condition in conditions.items():
        column = columns.get(name) or columns.get(match_name(name, columns) or "")
        if name == CASE_ID_KEY or (normalize_key(name) == "id" and (column is None or column.role == "id")):
            mask &= _match_ids(cases, name, condition, len(mask))
        elif column is None:
            message = f"Unknown filter column {quote_value(name)}{format_suggestion(name, columns)}"
            raise InputError(message, code="unknown_column")
        else:
            numbers, encode_category = _get_column_numbers(schema, cases, column)
            try:
                if get_id_columns(schema.columns) == [column]:
                    numbers = _fill_missing_ids(cases, column, numbers, condition)
                mask &= _match_column(column, numbers, encode_category, condition)
            except CellError as error:
                message = f"Invalid filter on {quote_value(column.name)}: {error}."
                raise InputError(message, code="invalid_filter") from None
    return mask


def _parse_condition(name: str, raw_condition: object) -> Condition:
    condition: Condition = dict(raw_condition) if isinstance(raw_condition, Mapping) else {"in": raw_condition}
    if not condition or not condition.keys() <= {"min", "max", "in", "not"}:
        expected = 'a value, a list, or an object with "min", "max", "in" or "not"'
        raise InputError(f"Invalid filter on {quote_value(name)}: expected {expected}.", code="invalid_filter")
    for key in condition.keys() & {"in", "not"}:
        condition[key] = list(condition[key]) if isinstance(condition[key], list | tuple | set) else [condition[key]]
    return condition


def _match_ids(cases: CaseBase, name: str, condition: Condition, position_count: int) -> BoolArray:
    has_range = not condition.keys() <= {"in", "not"}
    if has_range or any(type(case_id) not in (str, int) for ids in condition.values() for case_id in ids):
        message = f'Invalid filter on {quote_value(name)}: expected ids, as in {{"not": ["a1"]}}, and no range.'
        raise InputError(message, code="invalid_filter")
    mask = np.full(position_count, "in" not in condition)
    for key in ("in", "not"):
        positions = (cases.find_position(str(case_id)) for case_id in condition.get(key, ()))
        mask[[position for position in positions if position is not None]] = key == "in"
    return mask


def _get_column_numbers(schema: Schema, cases: CaseBase, column: Column) -> tuple[Float64Array, CategoryEncoder]:
    """Return the numbers that `cases` stores for `column`, and the function that encoded its categories."""
    if column.role == "target":
        return np.asarray(cases.values), hash_category
    for feature_index, feature in enumerate(schema.features):
        if feature.column == column:
            return get_column(cases.parsed, feature_index), feature.get_code
    return get_column(cases.metadata, get_metadata_columns(schema).index(column)), hash_category


def _fill_missing_ids(cases: CaseBase, column: Column, numbers: Float64Array, condition: Condition) -> Float64Array:
    """Fill in the id `column` for the cases in `condition` that were retained with an id but without that cell."""
    numbers = numbers.copy()
    for value in (*condition.get("in", ()), *condition.get("not", ())):
        positions = [position for position in cases.find_duplicate_positions(str(value)) if np.isnan(numbers[position])]
        numbers[positions] = convert_cell_to_number(column.parse(value))
    return numbers


def _match_column(
    column: Column, numbers: Float64Array, encode_category: CategoryEncoder, condition: Condition
) -> BoolArray:
    mask = np.ones(len(numbers), bool)
    for key in condition.keys() & {"in", "not"}:
        operands = [convert_cell_to_number(column.parse(value), encode_category) for value in condition[key]]
        is_member = np.isin(numbers, operands)
        if np.isnan(operands).any():
            is_member |= np.isnan(numbers)
        if days := [day for day, value in zip(operands, condition[key], strict=True) if _is_day(column, day, value)]:
            is_member |= np.isin(np.floor(numbers), days)
        mask &= is_member if key == "in" else ~is_member
    for key in ("min", "max"):
        if condition.get(key) is None:
            continue
        bound = column.parse(condition[key])
        if not isinstance(bound, float):
            cause = 'categories have no range; use "in" or "not"' if column.is_label else f'"{key}" is empty'
            raise CellError(cause, code="invalid_filter")
        if key == "min":
            mask &= numbers >= bound
        else:
            mask &= numbers < bound + 1 if _is_day(column, bound, condition[key]) else numbers <= bound
    return mask


def _is_day(column: Column, number: float, raw_value: object) -> bool:
    """Return whether `raw_value`, parsed as `number`, is a date without a time, which matches the whole day."""
    return column.kind == "date" and number.is_integer() and ":" not in str(raw_value)


def build_search_mask(cases: CaseBase, search: str) -> BoolArray:
    """Return a mask of the live `cases` where each word of `search` is the value or is in the id or a visible cell."""
    words = check_unicode(search).split()
    if len(words) > MAX_SEARCH_WORDS or len(search) > MAX_SEARCH_LENGTH:
        message = f"search is limited to {MAX_SEARCH_WORDS} words and {MAX_SEARCH_LENGTH} characters."
        raise InputError(message, code="search_too_long")
    mask = cases.live_mask
    for word in words:
        # The pattern starts at the end of a JSON key, so that it matches cells and not column names.
        cell_pattern = r'[^\\]":(?:"(?:[^"\\]|\\.)*|[^",]*)' + _escape_regex(orjson.dumps(word).decode()[1:-1])
        word_mask = cases.ids.match_regex(_escape_regex(word)) | cases.visible_json.match_regex(cell_pattern)
        if word.removeprefix("-").replace(".", "", 1).isdecimal():
            word_mask |= np.asarray(cases.values) == float(word)
        mask &= word_mask
    return mask


def _escape_regex(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)

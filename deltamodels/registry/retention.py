"""The validation of one request's new cases, block by block. Until the commit, each is kept only in a compact form."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
from pydantic_core import from_json, to_json

from deltamodels.cases.records import Cells, ParsedCase, parse_case
from deltamodels.errors import ConflictError, Diagnostic, quote_value
from deltamodels.prediction.blocks import RowErrorCollector, compute_block_size
from deltamodels.prediction.case_validation import (
    NewCase,
    assign_case_ids,
    check_new_cases,
    is_new_case,
    is_same_case,
    parse_new_cases,
)
from deltamodels.prediction.predictor import PredictOptions
from deltamodels.preprocessing.schema import Schema
from deltamodels.registry.model_cache import Snapshot
from deltamodels.storage.edit_log import LogEntry, build_tombstone
from deltamodels.storage.repository import Transaction

type CaseReader = Callable[[int, int], Sequence[NewCase]]
"""Given a start index and a maximum count, returns at least one case."""

MAX_WARNINGS = 100


class Retention:
    """The cases that `transaction` adds to `snapshot`. Iterating over it builds the log entry of each new one.

    `confirm` accepts outlier values and previously forgotten cases.
    """

    def __init__(self, transaction: Transaction, snapshot: Snapshot, *, confirm: bool) -> None:
        self._transaction, self._snapshot, self._confirm = transaction, snapshot, confirm
        self._digest_counts = Counter[str]()
        self._new_cases: dict[str, tuple[int, ParsedCase, bytes]] = {}  # By id: the index, the case and its cells.
        self.ids: list[str] = []
        self.warnings: list[Diagnostic] = []

    def __len__(self) -> int:
        return len(self._new_cases)

    def __iter__(self) -> Iterator[LogEntry]:
        for case_id, (_, _, cells_json) in self._new_cases.items():
            yield self._transaction.build_entry("retain", self._snapshot.version, case_id, cells=from_json(cells_json))

    def add_cases(self, read_cases: CaseReader, case_count: int) -> None:
        """Validate the `case_count` cases from `read_cases`, and record their ids and warnings."""
        block_size = compute_block_size(self._snapshot.predictor, PredictOptions())
        start, collector = 0, RowErrorCollector()
        while start < case_count:
            cases = read_cases(start, block_size)
            with collector.collect_errors(start, start + len(cases) == case_count):
                self._add_block(cases, start)
            start += len(cases)

    def _add_block(self, cases: Sequence[NewCase], start: int) -> None:
        predictor = self._snapshot.predictor
        queries, rows = parse_new_cases(predictor, cases)
        ids = assign_case_ids(predictor, cases, rows, self._digest_counts)
        values, unconfirmed_indices = np.empty(len(cases)), []
        for index, (case_id, cells) in enumerate(zip(ids, rows, strict=True)):
            case = parse_case(predictor.schema, cells)
            values[index] = case.value
            aliases = self._transaction.log.get_aliases(case_id)
            if all(is_new_case(predictor, self._snapshot.cases, alias, case) for alias in aliases):
                # An array is smaller than a list, and that of the query also has the hidden features.
                compact_case = case._replace(visible_json=b"", parsed=cast(list[float], queries.parsed[index]))
                if self._add_new_case(start + index, case_id, compact_case, cells) and not self._confirm:
                    _check_not_forgotten(self._transaction, predictor.schema, case_id, cells)
                    unconfirmed_indices.append(index)
        check_new_cases(predictor, queries, values, unconfirmed_indices)
        self.ids += ids
        for index, case_warnings in sorted(queries.warnings.items()):
            for warning in case_warnings[: MAX_WARNINGS - len(self.warnings)]:
                self.warnings.append(Diagnostic(f"Case {start + index}: {warning}", warning.code))

    def _add_new_case(self, index: int, case_id: str, case: ParsedCase, cells: Cells) -> bool:
        """Record `case`, and return whether it is the first with `case_id`. Raise ConflictError if that one differs."""
        first_index, first_case, _ = self._new_cases.setdefault(case_id, (index, case, to_json(cells)))
        if not is_same_case(self._snapshot.predictor, first_case, case):
            message = f"Cases {first_index} and {index} differ but have the same id {quote_value(case_id)}."
            raise ConflictError(message, code="case_id_conflict")
        return first_index == index


def _check_not_forgotten(transaction: Transaction, schema: Schema, case_id: str, cells: Cells) -> None:
    """Raise ConflictError if `case_id` was forgotten with these `cells`, so that a late retry cannot restore it.

    If `schema` has hidden features, any `cells` match, because a comparison would confirm a guessed cell.
    """
    if transaction.state.forgotten:
        history = transaction.log.get_history(case_id, transaction.state.revision)
        tombstones = [tombstone for entry in history for tombstone in entry.content.marks]
        if any(
            schema.has_hidden_features or build_tombstone(tombstone.columns, cells).digest == tombstone.digest
            for tombstone in tombstones
        ):
            message = f"Case {quote_value(case_id)} was forgotten; set confirm to retain it again."
            raise ConflictError(message, code="case_forgotten")

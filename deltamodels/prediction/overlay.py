"""Case edits as an overlay on a stored version. Applying them takes time proportional to the edits, not the cases."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from deltamodels._typing import IndexArray
from deltamodels.cases.edited_case_base import EditedCaseBase, stack_lazily
from deltamodels.cases.ranges import NO_POSITIONS, CaseRanges, RangeIndex, build_empty_ranges, insert_sorted
from deltamodels.cases.records import Cells, ParsedCase, is_stored_case, parse_case
from deltamodels.errors import CellError
from deltamodels.prediction.adaptation import RetrievalSpace, compute_representation, get_space_methods
from deltamodels.prediction.added_cases import AddedCases, Rows, build_space_rows
from deltamodels.prediction.predictor import Predictor
from deltamodels.retrieval.factory import CompositeIndex, ExactPart, build_stored_part


class CaseEdit(NamedTuple):
    """The new state of one case."""

    ids: tuple[str, ...]  # The id of the case, then its aliases in other versions.
    cells: Cells | None  # The complete new content, or None if the case is forgotten.


@dataclass(frozen=True)
class IdSet:
    """An immutable set that shares its `layers` with its predecessors. Each layer is over twice the next one's size."""

    layers: tuple[frozenset[str], ...] = ()

    def __contains__(self, case_id: str) -> bool:
        return any(case_id in layer for layer in self.layers)

    def add_ids(self, case_ids: Iterable[str]) -> IdSet:
        """Return the union with `case_ids`, in amortized logarithmic time per id."""
        layers, last_layer = list(self.layers), frozenset(case_ids)
        while layers and len(layers[-1]) <= 2 * len(last_layer):
            last_layer |= layers.pop()
        return IdSet((*layers, last_layer))


@dataclass(frozen=True)
class EditOverlay:
    """The accumulated edits of the `base` predictor. A correction drops the stored case and adds a new one."""

    base: Predictor
    incompatible_edits: Mapping[str, str] = field(default_factory=dict)  # Why this version cannot use a case, by id.
    dropped_positions: IndexArray = field(default_factory=NO_POSITIONS.copy)  # Sorted.
    stored_ranges: CaseRanges | None = None  # Those of the stored cases that are not dropped, if any is.
    added: AddedCases | None = None
    edited_ids: IdSet = IdSet()

    def apply_edits(self, edits: Iterable[CaseEdit]) -> EditOverlay:
        """Return a new overlay that also includes `edits`, applied in order."""
        changed_ids: set[str] = set()
        new_cases: dict[str, ParsedCase] = {}
        new_reasons: dict[str, str] = {}
        for edit in edits:
            changed_ids.update(edit.ids)
            for case_id in edit.ids:
                new_cases.pop(case_id, None)
                new_reasons.pop(case_id, None)
            try:
                if edit.cells is not None:
                    case = parse_case(self.base.schema, edit.cells)
                    # An array takes a quarter of the memory of a list.
                    new_cases[edit.ids[0]] = case._replace(parsed=cast(list[float], np.array(case.parsed)))
            except CellError as error:
                new_reasons[edit.ids[0]] = str(error)
        stored_positions = self._find_stored_positions(new_cases)
        new_cases = {case_id: new_cases[case_id] for case_id in sorted(new_cases.keys() - stored_positions.keys())}
        added = AddedCases(build_empty_ranges(self.base.schema)) if self.added is None else self.added
        added = added.replace_cases(changed_ids, self._build_rows(new_cases) if new_cases else {})
        reasons = self.incompatible_edits
        if new_reasons or any(case_id in reasons for case_id in changed_ids):
            reasons = {key: reason for key, reason in reasons.items() if key not in changed_ids} | new_reasons
        overlay = replace(
            self, incompatible_edits=reasons, added=added, edited_ids=self.edited_ids.add_ids(changed_ids)
        )
        return overlay._drop_stored_cases(changed_ids, list(stored_positions.values()))

    def _drop_stored_cases(self, case_ids: Iterable[str], restored_positions: list[int]) -> EditOverlay:
        positions = [position for position in map(self.base.cases.find_position, case_ids) if position is not None]
        if not positions:
            return self
        dropped_positions = insert_sorted(self.dropped_positions, np.array(positions, np.intp))
        dropped_positions = np.delete(dropped_positions, dropped_positions.searchsorted(restored_positions))
        range_index = self.base.range_index or RangeIndex(self.base.schema, self.base.cases)
        stored_ranges = range_index.compute_ranges(dropped_positions)
        return replace(self, dropped_positions=dropped_positions, stored_ranges=stored_ranges)

    def _find_stored_positions(self, cases: Mapping[str, ParsedCase]) -> dict[str, int]:
        """Return, by id, the positions of those `cases` that differ from a stored case at most in hidden cells.

        They stay in the stored index, because an added case has other rounding errors and is always searched exactly.
        """
        schema, stored_cases = self.base.schema, self.base.cases
        if not schema.has_hidden_features:
            return {}
        positions = {case_id: stored_cases.find_position(case_id) for case_id in cases}
        return {
            case_id: position
            for case_id, position in positions.items()
            if position is not None and is_stored_case(schema, stored_cases, position, cases[case_id])
        }

    def _build_rows(self, cases: Mapping[str, ParsedCase]) -> Rows:
        visible_json, parsed, values, metadata = zip(*cases.values(), strict=True)
        arrays: dict[str, NDArray[Any]] = {
            "ids": np.array([case_id.encode() for case_id in cases], object),
            "visible_json": np.array(visible_json, object),
            "parsed": np.array(parsed),
            "values": np.array(values),
            "metadata": np.array(metadata),
            "insertion_points": np.array([bisect_left(self.base.cases.ids, key.encode()) for key in cases], np.intp),
        }
        # A network's rounding depends on the batch size, and workers apply edits in different batches, so pad to 16.
        padded_rows = np.resize(arrays["parsed"], (ceil(len(cases) / 16) * 16, len(parsed[0])))
        for space_name, fitted in get_space_methods(self.base.fitted_methods).items():
            points, states = compute_representation(fitted, self.base.schema, padded_rows)
            arrays |= build_space_rows(space_name, points[: len(cases)], states[: len(cases)])
        return arrays

    def build_predictor(self) -> Predictor:
        """Build a predictor that reflects all edits and shares the stored arrays of `base`."""
        added = self.added
        if added is None or (not len(added) and not len(self.dropped_positions)):
            return self.base
        insertion_points = added.rows.get("insertion_points", NO_POSITIONS)
        edits = self.dropped_positions, added.sorted_rows, insertion_points
        cases = EditedCaseBase.from_edits(self.base.cases, added.cases, *edits)
        added_positions = np.arange(len(self.base.cases), len(self.base.cases) + len(added.cases))
        spaces = {name: self._build_space(name, cases, added, added_positions) for name in self.base.spaces}
        ranges = (self.stored_ranges or self.base.ranges).merge(added.ranges)
        return replace(self.base, cases=cases, spaces=spaces, known_ranges=ranges)

    def _build_space(
        self, space_name: str, cases: EditedCaseBase, added: AddedCases, added_positions: IndexArray
    ) -> RetrievalSpace:
        index, states = self.base.spaces[space_name].index, self.base.spaces[space_name].states
        stored_part = build_stored_part(index, self.dropped_positions if len(self.dropped_positions) else None)
        if not len(added):
            return RetrievalSpace(CompositeIndex(index.points, (stored_part,), cases.rank_positions), states)
        added_index = added.build_index(space_name)
        parts = stored_part, ExactPart(added_index, added_positions, added.dead_rows if len(added.dead_rows) else None)
        composite_index = CompositeIndex(stack_lazily(index.points, added_index.points), parts, cases.rank_positions)
        return RetrievalSpace(composite_index, stack_lazily(states, added.rows[f"{space_name}.states"]))

"""The public Python API for stored models."""

import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from deltamodels._typing import Float64Array
from deltamodels.options import validate_options
from deltamodels.prediction.explanation import find_contradicted_cases
from deltamodels.prediction.frames import convert_rows_to_cases, explain_rows, predict_rows
from deltamodels.prediction.predictor import Predictor
from deltamodels.registry import archive, descriptions, promotion
from deltamodels.registry.case_editor import CaseEditor
from deltamodels.registry.model_cache import ModelCache, Snapshot
from deltamodels.storage.filesystem import Home, write_atomically
from deltamodels.storage.manifest import Manifest
from deltamodels.storage.repository import ModelDirectory

StrPath = str | os.PathLike[str]


class Model:
    """A stored model, as returned by `load_model`. Unless pinned, it follows every process's edits and promotions.

    Each edit is atomic, applies to all versions, and is validated against the live version.
    """

    def __init__(self, home: Home, name: str, version: int | None = None, revision: int | None = None) -> None:
        self.name, self._home, self._pin = name, home, (version, revision)
        self._cache = ModelCache(home)
        self._editor = CaseEditor(self._cache, name)
        self._directory = self.snapshot.directory

    def __repr__(self) -> str:
        return f"Model(name={self.name!r}, version={self.version}, revision={self.revision})"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Model, (self._home, self.name, *self._pin)  # The other process memory-maps the same files.

    @property
    def snapshot(self) -> Snapshot:
        """The loaded version and revision that the next call uses."""
        if self._pin == (None, None):
            return self._cache.get(self.name)
        return self._cache.get_pinned(self.name, *self._pin)

    @property
    def version(self) -> int:
        """The pinned version, or else the live one."""
        return self.snapshot.version

    @property
    def revision(self) -> int:
        """The pinned revision, or else the number of requests that have edited cases."""
        return self.snapshot.revision

    @property
    def manifest(self) -> Manifest:
        """The version's training options, scores, notes and warnings."""
        return self.snapshot.manifest

    @property
    def predictor(self) -> Predictor:
        """The version's schema, cases and fitted methods."""
        return self.snapshot.predictor

    def predict(self, X: Any, **options: Any) -> Float64Array:
        """Return the predicted value of each row of `X`, shape (row_count,). Raise QueryError for invalid rows.

        Parameters
        ----------
        X : DataFrame, dict, list of dicts, or array of shape (row_count, feature_count)
            The queries. An array's columns are in the order of the training table.
        **options
            As in a prediction request: `method`, `nte`, `coverage`, `where` and `refuse_beyond`.
        """
        return predict_rows(self.predictor, X, options)

    def explain(self, X: Any, **options: Any) -> list[dict[str, Any]]:
        """Return each row's `value`, `interval`, `warnings`, `warning_codes` and `sources`, as in the service's reply.

        `X` and `options` are as for `predict`. The option `explain="features"` adds each source's `contributions`.
        """
        return explain_rows(self.predictor, X, options)

    def contradicted(self, count: int = 10) -> list[dict[str, Any]]:
        """Return the `count` cases that their neighbors contradict most, with an `expected` value and a `surprise`."""
        return find_contradicted_cases(self.predictor, count)

    def retain(self, X: Any, y: Any = None, *, ids: Iterable[str] | None = None, confirm: bool = False) -> list[str]:
        """Add the rows of `X` as cases, and return their ids. Repeating a call adds nothing.

        Parameters
        ----------
        X : as for `predict`
        y : scalar or array of shape (row_count,), optional
            The target values. Default: the target column of `X`.
        ids : iterable of str, optional
            Default: from the id columns, or else from each row's content. A conflicting id raises ConflictError.
        confirm : bool
            Accept values that are far from their predictions, and cases that were forgotten.
        """
        cases = convert_rows_to_cases(self._cache.get(self.name).predictor, X, y, ids)
        return self._editor.retain(cases, confirm=confirm).ids

    def correct(
        self,
        case_id: str,
        features: Mapping[str, Any] | None = None,
        value: float | str | None = None,
        *,
        confirm: bool = False,
    ) -> None:
        """Overwrite `features` (by column name), the target `value`, or both, of the case `case_id`.

        The id and the other cells are unchanged. `confirm` accepts a value that is far from the prediction; with no
        change, it makes an excluded outlier a source.
        """
        self._editor.correct(case_id, features or {}, value, confirm=confirm)

    def forget(self, *ids: str | Iterable[str]) -> None:
        """Irreversibly erase cases from every version and the log. Each of `ids` is an id or an iterable of ids."""
        id_groups = ([group] if isinstance(group, str | Integral) else group for group in ids)
        self._editor.forget([str(case_id) for group in id_groups for case_id in group])

    def case(self, case_id: str) -> dict[str, Any]:
        """Return the `id`, `features`, `value`, `origin` and `outlier` of `case_id`, or raise NotFoundError."""
        return descriptions.get_case(self.snapshot, case_id).model_dump()

    def cases(
        self, search: str | None = None, where: Mapping[str, Any] | None = None, *, outliers: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Iterate, in id order, over the cases that contain every word of `search` and match the filter `where`.

        `outliers` selects only those that are excluded from the sources until they are corrected or confirmed.
        """
        options = validate_options(descriptions.BrowseOptions, {"search": search, "where": where, "outliers": outliers})
        return (case.model_dump() for case in descriptions.iter_cases(self.snapshot, options))

    def log(self, limit: int = 100) -> list[dict[str, Any]]:
        """Return the last `limit` case edits and version changes, newest first, without any case's content."""
        return [line.model_dump() for line in descriptions.read_log(self._directory, limit=limit).entries]

    def promote(self, version: int | None = None, *, confirm: bool = False) -> None:
        """Make `version` (default: this object's version) live, even if its automatic promotion was blocked.

        Raise ConflictError if it shows a column that is now hidden, unless `confirm` is set.
        """
        promotion.promote_version(self._directory, self.version if version is None else version, confirm=confirm)

    def roll_back(self, *, confirm: bool = False) -> None:
        """Make the previously live version live again, or raise ConflictError if there is none. Case edits stay.

        `confirm` is as for `promote`.
        """
        promotion.roll_back(self._directory, confirm=confirm)

    def delete_version(self, version: int) -> None:
        """Delete the files of `version`, or raise ConflictError if it is live. Its number is never reused."""
        promotion.delete_version(self._directory, version)

    def export(self, path: StrPath) -> None:
        """Write all versions, edits and the log to the zip file `path`, for `import_model`."""
        with write_atomically(Path(path)) as file:
            archive.export_model(self._home, self.name, file)


def load_model(
    name: str, home: StrPath | None = None, version: int | None = None, revision: int | None = None
) -> Model:
    """Load the model `name`, or raise NotFoundError. TensorFlow is not required.

    Parameters
    ----------
    name : str
    home : path, optional
        The data directory. Default: `$DELTAMODELS_HOME`, or else `./deltamodels-data`.
    version, revision : int, optional
        Pin the model to a version, a revision or both. Default: follow the live version and the latest revision.
    """
    return Model(Home.find(home), name, version, revision)


def import_model(path: StrPath, name: str, home: StrPath | None = None) -> Model:
    """Store the file `path` from `Model.export` as the model `name` in `home` (see `load_model`), and load it.

    Raise ConflictError if `name` is in use, and InputError if the file is not a valid export.
    """
    archive.import_model(Home.find(home), name, Path(path))
    return load_model(name, home)


def delete_model(name: str, home: StrPath | None = None) -> None:
    """Irreversibly delete the model `name` in `home` (see `load_model`), with all its versions, edits and log."""
    promotion.delete_model(ModelDirectory.open_existing(Home.find(home), name))

"""The version lifecycle: publishing, the checks that block automatic promotion, rollback and deletion."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

from deltamodels.errors import ConflictError, CorruptDataError, Diagnostic, NotFoundError, get_codes, quote_value
from deltamodels.preprocessing.schema import Schema
from deltamodels.registry.hidden_columns import check_no_exposure, compute_hidden_names, find_exposure
from deltamodels.registry.model_cache import Snapshot, load_snapshot
from deltamodels.storage.bundle import Bundle
from deltamodels.storage.edit_log import Action
from deltamodels.storage.filesystem import move_atomically
from deltamodels.storage.manifest import Manifest, Score, VersionInfo, write_manifest
from deltamodels.storage.repository import ModelDirectory, ModelState, Transaction, begin_transaction, lock_model
from deltamodels.tables.columns import normalize_key

MAX_ROLLBACKS = 100
MIN_CASE_COUNT_RATIO = 0.8  # Of the new version to the live one.
SCORE_DROP_LIMITS = ((0.2, 1.25), (0.05, 2))  # (R² decrease, RMSE ratio). Exceeding both of a pair blocks promotion.
MAX_TARGET_RATIO = 3  # A target whose mean and spread both change by a larger factor is probably in another unit.


def publish_version(
    directory: ModelDirectory,
    bundle_path: Path,
    *,
    origin: str | None = None,
    aliases: Iterable[tuple[str, str]] = (),
    key_name: str | None = None,
    before_commit: Callable[[], None] = lambda: None,
) -> int:
    """Move `bundle_path` into `directory` as the next version, promote it unless blocked, and return its number.

    `origin` identifies the model whose edits the bundle includes, `aliases` pairs new and old case ids, and `key` names
    the API key. `before` is called under the lock, and may raise to abort. A job that runs twice adds one version.
    """
    message = f"Model {quote_value(directory.name)} was deleted during the training; train it again."
    with ExitStack() as stack:
        try:
            transaction = stack.enter_context(begin_transaction(directory, key_name, create=origin is None))
        except NotFoundError:
            raise ConflictError(message, code="model_deleted") from None
        state, bundle = transaction.state, Bundle(bundle_path)
        manifest, schema = bundle.manifest, bundle.schema
        if origin not in (None, state.origin):
            raise ConflictError(message, code="model_deleted")
        if manifest.job and (version := directory.find_job_version(manifest.job)):
            return version
        blockers: list[Diagnostic] = []
        if state.live:
            with suppress(CorruptDataError):  # Any version is better than a corrupt live one.
                blockers += find_promotion_blockers(Bundle(directory.get_bundle_path(state.live)), bundle)
            blockers += filter(None, [find_exposure(directory, state, schema.columns)])
        reasons, codes = (*manifest.waiting, *blockers), manifest.waiting_codes + get_codes(blockers)
        write_manifest(bundle_path, manifest.model_copy(update={"waiting": reasons, "waiting_codes": codes}))
        before_commit()
        transaction.log.add_aliases(aliases)
        transaction.erase_from_bundle(bundle_path, manifest.revision)
        version = state.latest + 1
        (directory.path / "versions").mkdir(exist_ok=True)
        move_atomically(bundle_path, directory.get_bundle_path(version))
        entries = [transaction.build_entry("store", version)]
        if reasons:
            transaction.commit(entries, latest=version)
        else:
            entries.append(transaction.build_entry("promote", version))
            hidden = compute_hidden_names(directory, state, schema)
            transaction.commit(entries, latest=version, live=version, earlier=_extend_history(state), hidden=hidden)
    return version


def find_promotion_blockers(live: Bundle, new: Bundle) -> Iterator[Diagnostic]:
    """Yield each reason why `new` must not replace `live` automatically, as a lowercase clause."""
    old_target, new_target = live.schema.target, new.schema.target
    old_name, new_name = old_target.column.name, new_target.column.name
    if normalize_key(old_name) != normalize_key(new_name):
        yield Diagnostic(f"its target is {quote_value(new_name)}, not {quote_value(old_name)}", code="target_changed")
        return
    if _exceeds_ratio(old_target.center, new_target.center) and _exceeds_ratio(old_target.scale, new_target.scale):
        reason = f"its target mean is {new_target.center:,.4g}, not {old_target.center:,.4g}, which suggests a new unit"
        yield Diagnostic(reason, code="target_scale_changed")
    old_columns, new_columns = _get_column_signatures(live.schema), _get_column_signatures(new.schema)
    hidden_names = {name for name, _, role in old_columns | new_columns if role == "hidden"}
    changed_names = {name for name, _, _ in old_columns ^ new_columns}
    if labels := sorted({"a hidden column" if name in hidden_names else quote_value(name) for name in changed_names}):
        suffix = ", ..." if len(labels) > 5 else ""
        yield Diagnostic(f"its columns differ ({', '.join(labels[:5])}{suffix})", code="columns_changed")
    old_count, new_count = len(live.cases.sorted_positions), len(new.cases.sorted_positions)
    if new_count < MIN_CASE_COUNT_RATIO * old_count:
        yield Diagnostic(f"it has {new_count:,} cases, down from {old_count:,}", code="case_count_decreased")
    old_score, new_score = _get_default_score(live.manifest), _get_default_score(new.manifest)
    if old_score and new_score and _is_score_drop(old_score, new_score):
        yield Diagnostic(f"its RMSE is {new_score.rmse:,.4g}, up from {old_score.rmse:,.4g}", code="score_decreased")


def _is_score_drop(old: Score, new: Score) -> bool:
    r2_decrease = (old.r2 or 0) - (new.r2 or 0)
    return any(r2_decrease > r2_limit and new.rmse > ratio * old.rmse for r2_limit, ratio in SCORE_DROP_LIMITS)


def _exceeds_ratio(first: float, second: float) -> bool:
    return max(abs(first), abs(second)) > MAX_TARGET_RATIO * min(abs(first), abs(second))


def _get_column_signatures(schema: Schema) -> set[tuple[str, str, str]]:
    columns = [column for column in schema.columns if column.role != "ignored"]
    return {
        (normalize_key(column.name), "label" if column.is_label else column.kind, column.role) for column in columns
    }


def _get_default_score(manifest: Manifest) -> Score | None:
    return manifest.evaluation.scores.get(list(manifest.methods)[-1]) if manifest.evaluation else None


def promote_version(
    directory: ModelDirectory, version: int, key_name: str | None = None, *, confirm: bool = False
) -> VersionInfo:
    """Make `version` of `directory` live, and log it under `key_name`. `confirm` lets it show a hidden column."""
    snapshot = load_snapshot(directory, version)  # A corrupt version must not go live.
    with begin_transaction(directory, key_name) as transaction:
        return _set_live_version(transaction, "promote", snapshot, _extend_history(transaction.state), confirm)


def roll_back(directory: ModelDirectory, key_name: str | None = None, *, confirm: bool = False) -> VersionInfo:
    """Make the previously live version of `directory` live again, as `promote_version` does. Case edits stay."""
    while True:
        state, versions = directory.read_state(), directory.list_versions()
        history = [version for version in state.earlier if version != state.live and version in versions]
        if not history:
            directory.check_exists()
            message = f"Model {quote_value(directory.name)} has no previously live version to roll back to."
            raise ConflictError(message, code="no_previous_version")
        snapshot = load_snapshot(directory, history[-1])
        with begin_transaction(directory, key_name) as transaction:
            if (transaction.state.live, transaction.state.earlier) == (state.live, state.earlier):
                return _set_live_version(transaction, "rollback", snapshot, history[:-1], confirm)


def _extend_history(state: ModelState) -> list[int]:
    return [version for version in (*state.earlier, state.live) if version][-MAX_ROLLBACKS:]


def _set_live_version(
    transaction: Transaction, action: Action, snapshot: Snapshot, history: list[int], confirm: bool
) -> VersionInfo:
    directory, state = transaction.directory, transaction.state
    version, schema = snapshot.version, snapshot.predictor.schema
    if snapshot.origin != state.origin:
        raise ConflictError(f"Model {quote_value(directory.name)} was replaced; try again.", code="model_deleted")
    directory.check_version(version)
    if not confirm:
        check_no_exposure(directory, state, version, schema, "set confirm to make it live anyway")
    if version != state.live:
        hidden = compute_hidden_names(directory, state, schema)
        transaction.commit([transaction.build_entry(action, version)], live=version, earlier=history, hidden=hidden)
    return VersionInfo(model=transaction.directory.name, version=version, revision=transaction.state.revision)


def delete_version(directory: ModelDirectory, version: int, key_name: str | None = None) -> None:
    """Delete `version`, which must not be live, from `directory`, and log it under `key_name`."""
    with lock_model(directory):  # Remove the files before writing anything, so that this works on a full disk.
        directory.check_version(version)
        if version == directory.read_state().live:
            raise ConflictError(f"Version {version} is live; promote another version first.", code="version_is_live")
        _remove_atomically(directory.get_bundle_path(version))
    with begin_transaction(directory, key_name) as transaction:
        transaction.commit([transaction.build_entry("delete", version)])


def delete_model(directory: ModelDirectory) -> None:
    """Delete the model in `directory`, with its versions, edits and log."""
    with lock_model(directory):
        for partly_deleted_path in directory.path.parent.glob(".*.deleted"):
            shutil.rmtree(partly_deleted_path, ignore_errors=True)
        _remove_atomically(directory.path)


def _remove_atomically(path: Path) -> None:
    shutil.rmtree(path.rename(path.with_name(f".{uuid4().hex}.deleted")), ignore_errors=True)

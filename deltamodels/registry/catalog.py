"""The descriptions of all models of a home, which may be far more than a process keeps loaded."""

from contextlib import suppress
from threading import Lock

from deltamodels.errors import CorruptDataError, DeltaModelsError, NotFoundError, UnavailableError
from deltamodels.registry.descriptions import ModelDescription, describe_model
from deltamodels.registry.model_cache import ModelCache, load_snapshot, read_state_bytes
from deltamodels.storage.repository import STATE_FILE, ModelDirectory, list_model_names


class ModelCatalog:
    """Describes the models of `cache`, and keeps each description until the model's state file changes."""

    def __init__(self, cache: ModelCache) -> None:
        self._cache = cache
        self._descriptions: dict[str, tuple[bytes, ModelDescription]] = {}  # With the content of the state file.
        self._lock = Lock()

    def describe_models(self) -> tuple[list[ModelDescription], dict[str, DeltaModelsError]]:
        """Return the description of each usable model, and by name the error of each other one.

        Models are loaded only if the cache can hold them all. Otherwise, corrupt case arrays are found on first use.
        """
        descriptions, errors = [], dict[str, DeltaModelsError]()
        with self._lock:
            names = list_model_names(self._cache.home)
            self._descriptions = {name: self._descriptions[name] for name in names if name in self._descriptions}
            for name in names:
                should_load = len(names) <= self._cache.capacity or name in self._cache.corrupt_names
                try:
                    with suppress(NotFoundError):  # The model was deleted after it was listed.
                        descriptions.append(self._describe_model(name, should_load))
                except (CorruptDataError, UnavailableError) as error:
                    if error.code == "resources_exhausted":  # That is the state of the process, not of this model.
                        raise
                    errors[name] = error
        return descriptions, errors

    def _describe_model(self, name: str, should_load: bool) -> ModelDescription:
        directory = ModelDirectory(name, self._cache.home.models / name)
        state_bytes = read_state_bytes(str(directory.path / STATE_FILE))  # Read first, as in ModelCache.
        snapshot = self._cache.get(name) if should_load else None
        if name in self._descriptions and self._descriptions[name][0] == state_bytes:
            return self._descriptions[name][1]
        try:
            description = describe_model(snapshot or load_snapshot(directory, lazy=True))
        except DeltaModelsError:
            raise
        except Exception:  # Unverified arrays can raise any exception. A full load reports the corrupt file.
            description = describe_model(self._cache.get(name))
        self._descriptions[name] = state_bytes or b"", description
        return description

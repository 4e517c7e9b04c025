"""API keys. Only the SHA-256 digest of each secret is stored."""

import hashlib
import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from ipaddress import ip_address
from stat import S_ISLNK
from typing import Literal, get_args

from filelock import FileLock
from pydantic import ValidationError

from deltamodels.errors import (
    ConflictError,
    CorruptDataError,
    InputError,
    NotFoundError,
    format_suggestion,
    quote_value,
)
from deltamodels.storage.access import path_exists, translate_access_errors
from deltamodels.storage.filesystem import Home, check_name, write_atomically
from deltamodels.storage.manifest import FrozenModel, read_versioned_json

FORMAT_VERSION = 1
KEYS_FILE = "keys.json"
ADMIN_KEY_VARIABLE = "DELTAMODELS_ADMIN_KEY"
ADMIN_KEY_NAME = "environment"
MIN_ADMIN_KEY_LENGTH = 32

Permission = Literal["predict", "read", "change"]
PERMISSIONS: tuple[Permission, ...] = get_args(Permission)


class ApiKey(FrozenModel):
    """A stored key. `rights` are its permissions, and `sha256` is the digest of its secret."""

    name: str
    rights: tuple[Permission, ...]
    sha256: str
    created: datetime
    revoked: datetime | None = None


class _KeyFile(FrozenModel):
    format: int = FORMAT_VERSION
    keys: list[ApiKey]


def read_keys(home: Home) -> list[ApiKey]:
    """Return the keys of `home`, oldest first, including revoked ones."""
    if not path_exists(home.root / KEYS_FILE):
        return []
    try:
        return _KeyFile.model_validate(read_versioned_json(home.root / KEYS_FILE, FORMAT_VERSION)).keys
    except ValidationError:
        message = f"{KEYS_FILE} is corrupt; restore it, or delete it and create new keys."
        raise CorruptDataError(message, code="corrupt_file") from None


def create_key(home: Home, name: str, permissions: Collection[Permission]) -> str:
    """Store a key `name` with `permissions` in `home`, and return its secret, which cannot be retrieved later."""
    if check_name(name) == ADMIN_KEY_NAME:
        raise InputError(f"The key name {quote_value(name)} is reserved for {ADMIN_KEY_VARIABLE}.", code="invalid_name")
    secret = f"dm_{secrets.token_urlsafe(32)}"
    home.root.mkdir(parents=True, exist_ok=True)
    with _edit_keys(home) as keys:
        if any(key.name == name and not key.revoked for key in keys):
            raise ConflictError(f"Key {quote_value(name)} exists; revoke it or use a new name.", code="api_key_exists")
        rights = tuple(permission for permission in PERMISSIONS if permission in permissions)
        keys.append(ApiKey(name=name, rights=rights, sha256=_hash_secret(secret.encode()), created=datetime.now(UTC)))
    return secret


def revoke_key(home: Home, name: str) -> None:
    """Mark the active key `name` in `home` as revoked."""
    active_names = [key.name for key in read_keys(home) if not key.revoked]
    if name not in active_names:
        suggestion = format_suggestion(name, active_names)
        raise NotFoundError(f"There is no active key {quote_value(name)}{suggestion}", code="api_key_not_found")
    with _edit_keys(home) as keys:
        for index, key in enumerate(keys):
            if key.name == name and not key.revoked:
                keys[index] = key.model_copy(update={"revoked": datetime.now(UTC)})


@contextmanager
def _edit_keys(home: Home) -> Iterator[list[ApiKey]]:
    with translate_access_errors(), FileLock(home.root / "keys.lock"):
        keys = read_keys(home)
        yield keys
        with write_atomically(home.root / KEYS_FILE) as file:
            file.write(_KeyFile(keys=keys).model_dump_json(indent=2).encode())


class Keyring:
    """A server's cache of the active keys. Each use checks the key file, so a change applies to the next request."""

    def __init__(self, home: Home) -> None:
        self._home, self._path = home, str(home.root / KEYS_FILE)
        self._admin_keys = _read_admin_keys()
        self._file_signature: tuple[int, ...] | None = ()
        self._keys = self._admin_keys or None

    def get_active_keys(self) -> dict[str, ApiKey] | None:
        """Return the keys by digest, or None if there never was one. Revoking the last key must not disable auth."""
        signature = self._read_signature()
        if signature is None or signature != self._file_signature:  # If the file is inaccessible, read_keys raises.
            self._keys = {key.sha256: key for key in read_keys(self._home) if not key.revoked} | self._admin_keys
            self._file_signature = signature
        return self._keys

    def _read_signature(self) -> tuple[int, ...] | None:
        """Return a value that changes with the key file: () if it is absent, and None if it is inaccessible."""
        stat = None
        try:
            stat = os.lstat(self._path)  # Path.lstat takes twice as long.
            if S_ISLNK(stat.st_mode):
                stat = os.stat(self._path)  # noqa: PTH116
        except OSError as error:
            return () if stat is None and isinstance(error, FileNotFoundError) else None
        return stat.st_ino, stat.st_mtime_ns, stat.st_size  # Each change adds bytes.


def find_key(keys: dict[str, ApiKey], secret: bytes) -> ApiKey | None:
    """Look up `secret` in `keys`. Only digests are compared, so the timing reveals nothing about a secret."""
    return keys.get(_hash_secret(secret))


def is_loopback(host: str) -> bool:
    """Return whether `host` is reachable only from this machine, the one case in which a server needs no key."""
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _read_admin_keys() -> dict[str, ApiKey]:
    if not (secret := os.environ.get(ADMIN_KEY_VARIABLE, "").strip()):
        return {}
    if len(secret) < MIN_ADMIN_KEY_LENGTH:
        message = f"{ADMIN_KEY_VARIABLE} needs at least {MIN_ADMIN_KEY_LENGTH} characters; try `openssl rand -hex 32`."
        raise InputError(message, code="invalid_setting")
    digest = _hash_secret(secret.encode())
    return {digest: ApiKey(name=ADMIN_KEY_NAME, rights=PERMISSIONS, sha256=digest, created=datetime.now(UTC))}


def _hash_secret(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()  # A secret has 256 random bits, so a salt or slow hash adds nothing.

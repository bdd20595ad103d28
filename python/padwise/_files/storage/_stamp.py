"""What stands for a file's content in the key of a cache."""

import hashlib
import json
import os

from padwise._files._file import File
from padwise._files.storage._content import opened, require_unchanged
from padwise._files.storage._retry import Retry
from padwise._files.storage._store import Store

# What stores call a digest of the content. A time in seconds would miss a quick second write.
_VERSIONS = ("etag", "blob_id", "md5hash", "content-md5", "digest")
_BYTES_HASHED_AT_ONCE = 2**20


def stamp(file: File, *, retries: int = 0) -> str:
    """It changes whenever the content may have."""
    sidecar = file.sidecar and stamp(file.sidecar, retries=retries)
    return json.dumps([file.name, file.size, _version(file, Retry(retries)), sidecar])


def _version(file: File, retry: Retry) -> object:
    if file.is_local:
        require_unchanged(file)
        # `cp -p`, rsync and archives set the time of modification, but cannot set that of change.
        return file.modified, os.stat(file.name).st_ctime_ns
    info = Store(file.storage_options, retry).ask("info", file.name)
    if versions := [str(it) for key, it in info.items() if it and key.lower() in _VERSIONS]:
        return sorted(versions)
    digest = hashlib.sha256()
    with opened(file, retry) as content:
        stored = content.stored()
        while block := stored.read(_BYTES_HASHED_AT_ONCE):
            digest.update(block)
    return digest.hexdigest()

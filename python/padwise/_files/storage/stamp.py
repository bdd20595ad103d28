"""Short strings that stand for a file's content, in the key of a cache and in a manifest."""

import hashlib
import json
import os
from collections.abc import Iterator

import xxhash

from padwise._files.file import File
from padwise._files.options import TABLES
from padwise._files.storage import remote
from padwise._files.storage.content import opened, require_unchanged
from padwise._files.storage.retry import Retry

_BYTES_HASHED_AT_ONCE = 4 * 2**20


def stamp(file: File, may_read: bool = True) -> str:
    """Returns a string for a cache key, which changes whenever the file's content may have.

    If the store of a remote file has no digest of it, the file is read and hashed. Without
    `may_read`, only its name and size stand for it.
    """
    sidecar = file.sidecar and stamp(file.sidecar, may_read)
    spelled = [file.name + file.route.query, file.size, _version(file, may_read), sidecar]
    if file.strict_csv and file.named_format in TABLES:
        spelled.append("strict")
    return json.dumps(spelled + list(file.options.given().items()))


def _version(file: File, may_read: bool) -> object:
    """Returns a local file's times, or else the store's digests, or else a hash of the bytes."""
    if file.is_local:
        require_unchanged(file)
        # `cp -p`, rsync and archives set the modification time, but cannot set the change time
        # (ctime).
        return file.modified, os.stat(file.name).st_ctime_ns
    _, digests = Retry(file.retries).run(file.name, lambda: remote.described(file))
    if digests or not may_read:
        return digests
    digest = hashlib.sha256()
    for block in _stored_blocks(file):
        digest.update(block)
    return digest.hexdigest()


def checksum(file: File) -> str:
    """Returns the hash of the stored bytes that a manifest records for a shard."""
    digest = xxhash.xxh3_64()
    for block in _stored_blocks(file):
        digest.update(block)
    return digest.hexdigest()


def _stored_blocks(file: File) -> Iterator[bytes]:
    with opened(file) as content:
        stored = content.stored()
        while block := stored.read(_BYTES_HASHED_AT_ONCE):
            yield block

"""Moves a finished folder into place, so that a failed save never loses the previous data.

A save works in a hidden folder beside its destination, called its *stage*:

    lock    held by the saving process, and freed by the system however that process ends
    new/    what is being written
    old/    the previous data between two renames, if the system cannot swap folders in one step
"""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from padwise import _files
from padwise._errors import DataError, escaped
from padwise._files import manifest
from padwise._util.messages import option

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOTTY)


def prepare(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Checks that a save may go to `path`, and returns the resolved path.

    This also creates the parent folder, and cleans up after killed saves to the same path.
    """
    name = os.fsdecode(path)
    if not name or _files.is_url(name):
        shown = _files.without_secrets(name)
        raise ValueError(f"path must name a local folder, not {shown!r}; save, then upload")
    destination = Path(name).expanduser().resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    _clear_leftovers(destination)
    _require_replaceable(destination, overwrite)
    return destination


@contextmanager
def staged(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder to fill, which becomes `path` if the block ends without an error."""
    destination = prepare(path, overwrite)
    stage, lock = _claim_stage(destination)
    try:
        (stage / "new").mkdir()
        yield stage / "new"
        for path in [*(stage / "new").iterdir(), stage / "new"]:
            sync(path)
        # The destination is checked again, since hours may have passed.
        _require_replaceable(destination, overwrite)
        _publish(stage, destination, overwrite)
    finally:
        try:
            _discard(stage, lock, destination)
        except KeyboardInterrupt:
            # Deleting the replaced data can take long. Only a second Ctrl-C leaves it behind.
            _discard(stage, lock, destination)
            raise


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    is_windows = sys.platform == "win32"
    if is_windows and path.is_dir():
        # Windows cannot open a folder, and NTFS journals a folder's names anyway.
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        _flush(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":
        # On macOS, `fsync` only gets the bytes as far as the drive's own cache.
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _require_replaceable(destination: Path, overwrite: bool) -> None:
    """Raises unless `destination` is missing, empty, or a dataset that may be overwritten."""
    if not destination.exists():
        return
    if not destination.is_dir():
        raise FileExistsError(f"{escaped(destination)} is a file; choose another path")
    if os.path.ismount(destination):
        raise FileExistsError(f"{escaped(destination)} is a mount point; choose a folder within it")
    if foreign := _foreign_names(destination):
        raise FileExistsError(
            f"{escaped(destination)} holds {foreign[0]!r}, which is no part of a saved dataset, "
            "so it is never overwritten; choose another path, or move that away"
        )
    if not overwrite and any(destination.iterdir()):
        replace = option("overwrite=True", "--overwrite")
        raise FileExistsError(
            f"{escaped(destination)} holds a dataset; pass {replace} to replace it"
        )


def _foreign_names(folder: Path) -> list[str]:
    """Returns the names in `folder` that are not part of the dataset saved there."""
    own = set()
    for name, parse in (
        (manifest.MANIFEST, manifest.parse_manifest),
        (manifest.STATE, manifest.parse_state),
    ):
        with suppress(FileNotFoundError, IsADirectoryError, DataError):
            shards = parse(name, (folder / name).read_bytes())
            own |= {name, manifest.INFO, ".DS_Store", *(shard.name for shard in shards)}
    return sorted(
        path.name
        for path in folder.iterdir()
        if path.is_dir() or not (path.name in own or (own and manifest.is_leftover(path.name)))
    )


def _stage_prefix(destination: Path) -> str:
    return f".padwise-saving-{zlib.crc32(os.fsencode(destination.name)):08x}-"


def _claim_stage(destination: Path) -> tuple[Path, BaseFileLock]:
    """Creates a stage for a save to `destination`, and returns it with its lock."""
    while True:
        stage = Path(tempfile.mkdtemp(prefix=_stage_prefix(destination), dir=destination.parent))
        lock = FileLock(stage / "lock")
        # On a file system without locks, the save still works, but the stages of killed saves are
        # not removed.
        try:
            with suppress(OSError, NotImplementedError):
                lock.acquire()
        except KeyboardInterrupt:
            _discard(stage, lock, destination)
            raise
        # Before the lock was taken, another save may have mistaken this stage for a leftover and
        # removed it. In that case the loop makes a new one.
        if (stage / "lock").exists() if lock.is_locked else stage.exists():
            return stage, lock
        lock.release()


def _clear_leftovers(destination: Path) -> None:
    """Removes the stages of killed saves. A running save holds its lock, so its stage is kept."""
    for stage in destination.parent.glob(_stage_prefix(destination) + "*"):
        with suppress(OSError, NotImplementedError):
            lock = FileLock(stage / "lock")
            lock.acquire(blocking=False)
            _discard(stage, lock, destination)


def _discard(stage: Path, lock: BaseFileLock, destination: Path) -> None:
    """Removes a stage and releases its lock.

    If the save stopped between its two renames, the previous data is first moved back to
    `destination`.
    """
    try:
        if (stage / "old").exists():
            # Replaced data is renamed before it is deleted, so that a half-deleted `old` can never
            # be moved back.
            (stage / "old").rename(stage / "replaced" if destination.exists() else destination)
        shutil.rmtree(stage, ignore_errors=True)
    finally:
        lock.release()
    # NFS and Windows keep the lock file while it is open, and with it the stage. Now that the lock
    # is released, the stage can be removed.
    with suppress(OSError):
        if sys.platform == "win32":
            (stage / "lock").unlink(missing_ok=True)
        stage.rmdir()


def _publish(stage: Path, destination: Path, overwrite: bool) -> None:
    """Moves the stage's `new` folder to `destination`, in one step if the system can."""
    new = stage / "new"
    if destination.exists():
        shutil.copymode(destination, new)
    if not (overwrite and destination.exists()):
        if sys.platform == "win32" and destination.exists():
            destination.rmdir()  # Only POSIX renames onto an empty folder.
        # If another save has just finished, this rename fails and replaces nothing.
        new.rename(destination)
    elif not _swap(new, destination):
        destination.rename(stage / "old")
        new.rename(destination)
    sync(destination.parent)


def _swap(first: Path, second: Path) -> bool:
    """Exchanges two folders in one step. Returns False if that is not possible, as on NFS."""
    if sys.platform == "win32":
        return False
    libc = ctypes.CDLL(None, use_errno=True)
    one, other = os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _SWAP) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(one, other, _SWAP) == 0

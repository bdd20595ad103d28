"""Moves a finished folder into place, so that a failed save never loses the previous data.

A save works in a hidden folder beside its destination, called its *stage*:

    lock     held by the saving process, and freed by the system however that process ends
    shards/  the shards as they are written, and a record of each finished one
    new/     the folder that is to be put in place
    old/     the previous data between two renames, if the system cannot swap folders in one step

On some cluster file systems a lock holds only within one machine. So a stage's name also tells the
machine and the process that made it.
"""

import ctypes
import errno
import os
import re
import shutil
import socket
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock

from padwise import _files
from padwise._errors import DataError, WrongSoFar, escaped
from padwise._files import manifest
from padwise._util.messages import option

#: The name of a shard's record ends with this.
RECORD = ".record"

#: A stage of another machine or process is taken for a leftover once it has been idle this long.
_SECONDS_IDLE = 24 * 3600
_OWNER = re.compile(r"-of-(?P<machine>[0-9a-f]{8})-(?P<process>\d+)$")
#: The stages in which this process is saving now.
_own_stages: set[Path] = set()

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOTTY)


def prepare(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Checks that a save may go to `path`, and returns the resolved path.

    This also creates the parent folder, and cleans up after killed saves to the same path, unless
    they can be resumed.
    """
    name = os.fsdecode(path)
    if not name or _files.is_url(name):
        shown = _files.without_secrets(name)
        raise ValueError(f"path must name a local folder, not {shown!r}; save, then upload")
    destination = Path(name).expanduser().resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    _clear_leftovers(destination, keeps_unfinished=True)
    _require_replaceable(destination, overwrite)
    return destination


@dataclass(frozen=True)
class Stage:
    path: Path
    destination: Path

    @property
    def shards(self) -> Path:
        return self.path / "shards"

    @property
    def new(self) -> Path:
        return self.path / "new"

    @property
    def old(self) -> Path:
        return self.path / "old"

    @property
    def lock_file(self) -> Path:
        return self.path / "lock"

    @property
    def is_unfinished(self) -> bool:
        """Returns whether the stage has finished shards that have not been put in place."""
        return (self.shards / f"0{RECORD}").exists() and self.new.exists()

    def unfinished_others(self) -> list[Path]:
        """Returns the folders in which other saves to this destination have finished shards."""
        others = (other for other in _stages(self.destination) if other != self)
        return [other.shards for other in others if other.is_unfinished]

    def clear_others(self) -> None:
        _clear_leftovers(self.destination, keeps_unfinished=False)


@contextmanager
def staged(path: str | os.PathLike[str], overwrite: bool, keeps_shards: bool) -> Iterator[Stage]:
    """Yields an empty stage, whose `new` folder becomes `path` if the block ends without an error.

    With `keeps_shards`, an error leaves the finished shards for a later save.
    """
    destination = prepare(path, overwrite)
    stage, lock = _claim_stage(destination)
    is_kept = False
    try:
        stage.new.mkdir()
        stage.shards.mkdir()
        try:
            yield stage
            for written in [*stage.new.iterdir(), stage.new]:
                sync(written)
            # The destination is checked again, since hours may have passed.
            _require_replaceable(destination, overwrite)
        except BaseException as error:
            # The shards are of no use if another save finished first, or if their rows are wrong.
            was_second = not overwrite and os.path.exists(destination / manifest.MANIFEST)
            is_useless = was_second or isinstance(error, WrongSoFar)
            is_kept = keeps_shards and stage.is_unfinished and not is_useless
            raise
        _publish(stage, overwrite)
    finally:
        _own_stages.discard(stage.path)
        if is_kept:
            _give_up(stage, lock)
        else:
            try:
                _discard(stage, lock)
            except KeyboardInterrupt:
                # Deleting the replaced data can take long. Only a second Ctrl-C leaves it behind.
                _discard(stage, lock)
                raise


def _give_up(stage: Stage, lock: BaseFileLock) -> None:
    """Leaves a stage's shards to any later save, by taking the owner out of the stage's name."""
    lock.release()
    with suppress(OSError):
        for path in stage.new.iterdir():
            path.unlink()
        stage.path.rename(stage.path.with_name(_OWNER.sub("", stage.path.name)))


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


def _claim_stage(destination: Path) -> tuple[Stage, BaseFileLock]:
    """Creates a stage for a save to `destination`, and returns it with its lock."""
    while True:
        owner = f"-of-{_machine()}-{os.getpid()}"
        folder = tempfile.mkdtemp(owner, _stage_prefix(destination), destination.parent)
        stage = Stage(Path(folder), destination)
        _own_stages.add(stage.path)
        lock = FileLock(stage.lock_file)
        # On a file system without locks, the save still works, but the stages of killed saves are
        # not removed.
        try:
            with suppress(OSError, NotImplementedError):
                lock.acquire()
        except KeyboardInterrupt:
            _discard(stage, lock)
            raise
        # Before the lock was taken, another save may have mistaken this stage for a leftover and
        # removed it. In that case the loop makes a new one.
        if (stage.lock_file if lock.is_locked else stage.path).exists():
            return stage, lock
        lock.release()


def _machine() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _stages(destination: Path) -> list[Stage]:
    found = destination.parent.glob(_stage_prefix(destination) + "*")
    return [Stage(path, destination) for path in found]


def _clear_leftovers(destination: Path, keeps_unfinished: bool) -> None:
    """Removes the stages of killed and failed saves, and leaves those of running ones alone."""
    for stage in _stages(destination):
        with suppress(OSError, NotImplementedError):
            # If a save was killed between its two renames, `_discard` puts the data back.
            holds_the_data = stage.old.exists() and not destination.exists()
            is_wanted = keeps_unfinished and stage.is_unfinished
            if holds_the_data or not (is_wanted or _may_be_in_use(stage)):
                lock = FileLock(stage.lock_file)
                lock.acquire(blocking=False)
                _discard(stage, lock)


def _may_be_in_use(stage: Stage) -> bool:
    """Returns whether a save may be at work in `stage`, even if its lock seems to be free."""
    if (owner := _OWNER.search(stage.path.name)) is None:
        return False
    if owner["machine"] == _machine():
        if int(owner["process"]) == os.getpid():
            return stage.path in _own_stages
        # Windows has no way to probe a process with a signal, and its locks can be trusted.
        if sys.platform == "win32" or not _is_running(int(owner["process"])):
            return False
    changed = max(path.stat().st_mtime for path in [stage.path, *stage.path.rglob("*")])
    return time.time() - changed < _SECONDS_IDLE


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _discard(stage: Stage, lock: BaseFileLock) -> None:
    """Removes a stage and releases its lock.

    If the save stopped between its two renames, the previous data is first moved back.
    """
    destination = stage.destination
    try:
        if stage.old.exists():
            # Replaced data is renamed before it is deleted, so that a half-deleted `old` can never
            # be moved back.
            stage.old.rename(stage.path / "replaced" if destination.exists() else destination)
        shutil.rmtree(stage.path, ignore_errors=True)
    finally:
        lock.release()
    # NFS and Windows keep the lock file while it is open, and with it the stage. Now that the lock
    # is released, the stage can be removed.
    with suppress(OSError):
        if sys.platform == "win32":
            stage.lock_file.unlink(missing_ok=True)
        stage.path.rmdir()


def _publish(stage: Stage, overwrite: bool) -> None:
    """Moves the stage's `new` folder to its destination, in one step if the system can."""
    new, destination = stage.new, stage.destination
    if destination.exists():
        shutil.copymode(destination, new)
    if not (overwrite and destination.exists()):
        if sys.platform == "win32" and destination.exists():
            destination.rmdir()  # Only POSIX renames onto an empty folder.
        # If another save has just finished, this rename fails and replaces nothing.
        new.rename(destination)
    elif not _swap(new, destination):
        destination.rename(stage.old)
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

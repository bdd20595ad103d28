"""Windows, macOS and NFS, by imposing their rules on a real folder. Only Linux can do so."""

import errno
import ntpath
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import padwise
from padwise._files import paths
from padwise._save import staging

if sys.platform != "linux":
    pytest.skip("simulates other systems on Linux", allow_module_level=True)

import fcntl

OLD, NEW = [[1, 2], [3]], [[4], [5, 6], [7]]


def ids_at(source):
    return [row["input_ids"] for row in padwise.Dataset(source)]


def stream(ids):
    return padwise.Stream(lambda: {"input_ids": ids})


def is_open(path):
    """Or mapped."""
    targets = (os.path.realpath(it) for it in Path("/proc/self/fd").iterdir())
    return path in targets or path in Path("/proc/self/maps").read_text()


@pytest.fixture
def open_files_stay(monkeypatch):
    """On NFS a deleted file stays, under a hidden name, until it is closed."""

    def remove(path, *, dir_fd=None):
        folder = os.getcwd() if dir_fd is None else f"/proc/self/fd/{dir_fd}"
        if is_open(f"{os.path.realpath(os.path.join(folder, path))}/lock (deleted)"):
            raise OSError(errno.ENOTEMPTY, "Directory not empty")
        rmdir(path, dir_fd=dir_fd)

    rmdir = os.rmdir
    monkeypatch.setattr(os, "rmdir", remove)
    monkeypatch.setattr(staging, "_swap", lambda first, second: False)


def test_nfs_is_left_no_hidden_folder(tmp_path, open_files_stay):
    killed = tmp_path / f"{staging._stage_prefix(tmp_path / 'a')}killed"
    (killed / "new").mkdir(parents=True)
    stream(OLD).save(tmp_path / "a")
    stream(NEW).save(tmp_path / "a", overwrite=True)
    assert ids_at(tmp_path / "a") == NEW
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_flushes_the_drive(tmp_path, monkeypatch, is_supported):
    def control(descriptor, command):
        assert command == 51
        flushed.add(os.fstat(descriptor).st_ino)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    flushed = set()
    monkeypatch.setattr(staging, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    stream(NEW).save(tmp_path / "a", num_shards=2)
    assert flushed >= {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]}


@pytest.fixture
def windows_saving(monkeypatch):
    """What Windows refuses to open, sync, delete and rename."""
    real = SimpleNamespace(open=os.open, fsync=os.fsync, unlink=os.unlink, rename=os.rename)

    def open_file(path, flags, *more, **options):
        if os.path.isdir(path):
            raise PermissionError(path)
        return real.open(path, flags, *more, **options)

    def fsync(descriptor):
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        real.fsync(descriptor)

    def unlink(path, **options):
        if is_open(os.path.realpath(path)):
            raise PermissionError(path)
        real.unlink(path, **options)

    def rename(source, target):
        if os.path.exists(target):
            raise FileExistsError(target)
        real.rename(source, target)

    monkeypatch.setattr(staging, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(staging, "ctypes", None)
    monkeypatch.setattr(staging.shutil, "_use_fd_functions", False, raising=False)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    for name, function in zip(vars(real), (open_file, fsync, unlink, rename), strict=True):
        monkeypatch.setattr(os, name, function)


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_saving_on_windows(tmp_path, windows_saving, format):
    (tmp_path / "a").mkdir()
    stream(OLD).save(tmp_path / "a", format=format, num_shards=2)
    stream(NEW).save(tmp_path / "a", format=format, num_shards=2, overwrite=True)
    assert ids_at(tmp_path / "a") == NEW
    assert os.listdir(tmp_path) == ["a"]


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """To Linux, C:/data lies in a folder named "C:" within the working one."""
    stream(OLD).save(tmp_path / "C:/data/train/a")
    stream(NEW).save(tmp_path / "C:/data/test/a", format="parquet")
    monkeypatch.chdir(tmp_path)
    path = SimpleNamespace(**vars(ntpath))
    path.abspath = path.realpath = lambda name: ntpath.normpath(ntpath.join("C:\\data", name))
    monkeypatch.setattr(paths, "os", SimpleNamespace(path=path, fsdecode=os.fsdecode))
    monkeypatch.setattr(paths, "url2pathname", lambda path: path.lstrip("/").replace("/", "\\"))


@pytest.mark.parametrize(
    "source",
    [
        r"C:\data\train",
        r"C:\data\tr*\a\*.arrow",
        r"C:\*\train",
        r"C:\data\**\*.arrow",
        r"C://data/train",
        r"train\a\data-*",
        r"test\..\train",
        "file:///C:/data/train",
    ],
)
def test_paths_and_globs_on_windows(drive, source):
    assert ids_at(source) == OLD


def test_splits_and_long_paths_on_windows(drive):
    assert len(padwise.Dataset("C:\\data", split="test")) == len(NEW)
    for root in (r"\\?\C:", r"\\server\share"):
        pieces = paths.pieces(paths.resolved(root + r"\data\*.arrow"))
        assert pieces == [root.replace("\\", "/"), "data", "*.arrow"]

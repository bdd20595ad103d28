"""A full disk, a kill, another save or a mistaken path loses nothing. Each is really caused."""

import errno
import itertools
import os
import signal
import subprocess
import sys

import pytest

import padwise
from padwise._save import shards, staging

OLD, NEW = [[1, 2], [3]], [[4], [5, 6], [7]]


def dataset(ids):
    return padwise.Dataset({"input_ids": ids})


def ids_at(path):
    return padwise.Dataset(path).to_arrow()["input_ids"].to_pylist()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def saved(tmp_path):
    dataset(OLD).save(tmp_path / "saved", progress=False)
    return tmp_path / "saved"


@pytest.fixture(params=["swap", "two renames"])
def publishing(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(staging, "_swap", lambda first, second: False)
    return request.param


def test_overwriting_needs_asking(saved, publishing):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dataset(NEW).save(saved)
    assert ids_at(saved) == OLD
    saved.chmod(0o750)
    dataset(NEW).save(saved, format="parquet", overwrite=True)
    assert ids_at(saved) == NEW
    assert names(saved) == ["_padwise.json", "data-00000-of-00001.parquet"]
    assert names(saved.parent) == ["saved"]
    assert saved.stat().st_mode & 0o777 == 0o750


def test_saving_over_the_folder_being_read(saved, publishing):
    mapped = padwise.Dataset(saved)
    mapped.select([1, 0]).save(saved, overwrite=True)
    padwise.Stream([saved, saved]).save(saved, overwrite=True)
    assert ids_at(saved) == OLD[::-1] * 2
    assert mapped.to_arrow()["input_ids"].to_pylist() == OLD


def test_a_folder_of_save_to_disk_can_be_overwritten(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"input_ids": OLD}).save_to_disk(tmp_path / "a", num_shards=2)
    datasets.Dataset.from_dict({"input_ids": OLD}).save_to_disk(tmp_path / "a")
    datasets.load_from_disk(tmp_path / "a").map(lambda row: {"cached": 1})
    dataset(NEW).save(tmp_path / "a", overwrite=True)
    assert ids_at(tmp_path / "a") == NEW


def test_saving_through_a_link_keeps_the_link(saved):
    link = saved.with_name("link")
    link.symlink_to(saved)
    dataset(NEW).save(link, overwrite=True)
    assert link.is_symlink()
    assert ids_at(saved) == NEW


@pytest.mark.parametrize(
    "name",
    [
        "saved/notes.txt",
        "saved/checkpoints/model.bin",
        "other/data-00000-of-00001.arrow",
        "other/state.json",
        "other/dataset_dict.json",
        "file",
    ],
)
def test_anything_else_is_never_overwritten(saved, name):
    precious = saved.parent / name
    precious.parent.mkdir(exist_ok=True)
    precious.write_text("{}")
    with pytest.raises(FileExistsError, match="choose another path"):
        dataset(NEW).save(saved.parent / name.partition("/")[0], overwrite=True)
    assert precious.read_text() == "{}"


def stream_of_new(midway):
    def batches():
        yield from dataset(NEW[:1]).to_arrow().to_batches()
        midway()
        yield from dataset(NEW[1:]).to_arrow().to_batches()

    return padwise.Stream(batches)


def test_a_file_that_arrives_during_the_save_is_kept(saved):
    with pytest.raises(FileExistsError, match="notes.txt"):
        stream_of_new((saved / "notes.txt").touch).save(saved, overwrite=True)
    assert (saved / "notes.txt").exists()
    assert ids_at(saved) == OLD


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_failing_source(saved, format):
    for path in (saved, saved.with_name("fresh")):
        with pytest.raises(ZeroDivisionError):
            stream_of_new(lambda: 1 / 0).save(path, format=format, overwrite=True)
    assert ids_at(saved) == OLD
    assert names(saved.parent) == ["saved"]


def test_an_error_that_the_disk_reports_once_is_not_lost(saved, monkeypatch):
    def fail_once(descriptor):
        monkeypatch.undo()
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(shards, "_SYNC_BYTES", 0)
    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(OSError, match="Input/output"):
        dataset(NEW).save(saved, overwrite=True)
    assert ids_at(saved) == OLD


def test_a_live_save_is_not_cleared_by_another(saved):
    stream_of_new(lambda: dataset([[9]]).save(saved, overwrite=True)).save(saved, overwrite=True)
    assert ids_at(saved) == NEW
    assert names(saved.parent) == ["saved"]


def test_of_two_saves_to_a_new_path_the_first_to_finish_stays(tmp_path):
    with pytest.raises(FileExistsError):
        stream_of_new(lambda: dataset(OLD).save(tmp_path / "a")).save(tmp_path / "a")
    assert ids_at(tmp_path / "a") == OLD


def test_everything_is_on_the_disk_before_it_appears(tmp_path, monkeypatch):
    path, synced, fsync = tmp_path / "a", set(), os.fsync

    def recording(descriptor):
        fsync(descriptor)
        synced.add((os.fstat(descriptor).st_ino, path.exists()))

    monkeypatch.setattr(os, "fsync", recording)
    dataset(NEW).save(path, num_shards=2)
    assert {(each.stat().st_ino, False) for each in [path, *path.iterdir()]} <= synced
    assert (tmp_path.stat().st_ino, True) in synced


# For each line that it is sent, forks a save that is killed just before that file operation.
KILLED = f"""
import itertools, os, signal, sys
import padwise
from padwise._save import staging

path, publishing = sys.argv[1:]
if publishing == "two renames":
    staging._swap = lambda first, second: False
data = padwise.Dataset({{"input_ids": {NEW}}})
data.save(path + "/../../warm", progress=False)
for last in sys.stdin:
    if os.fork() == 0:
        steps = itertools.count()

        def kill(event, arguments):
            if event.startswith(("open", "os.", "fcntl.")) and next(steps) == int(last):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill)
        data.save(path, num_shards=2, overwrite=True, progress=False)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.slow
def test_a_kill_at_every_step(tmp_path, publishing):
    path = tmp_path / "parent/saved"
    command = [sys.executable, "-c", KILLED, path, publishing]
    outcomes = []
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as saver:
        for step in itertools.count():
            dataset(OLD).save(path, overwrite=True, progress=False)
            print(step, file=saver.stdin, flush=True)
            status = int(saver.stdout.readline())
            if status == 0:
                break
            assert status == -signal.SIGKILL
            outcomes.append(ids_at(path) if path.exists() else None)
            # Even a save that is refused clears up, and puts back a folder that was moved aside.
            with pytest.raises(FileExistsError):
                dataset([[9]]).save(path)
            assert ids_at(path) == (outcomes[-1] or OLD)
            assert names(path.parent) == ["saved"]
    between = [] if publishing == "swap" else [None]
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [OLD, *between, NEW]


FULL = f"""
import errno, os, sys
import numpy as np
import padwise

path = sys.argv[1] + "/saved"
padwise.Dataset({{"input_ids": {OLD}}}).save(path, progress=False)
ids = np.random.default_rng(0).integers(0, 2**60, (500, 1000))
large = padwise.Dataset({{"input_ids": ids.tolist()}})
for format in ("arrow", "parquet"):
    for size in ("100KB", "1GB"):
        try:
            large.save(path, format=format, max_shard_size=size, overwrite=True, progress=False)
        except OSError as error:
            kept = padwise.Dataset(path).to_arrow()["input_ids"].to_pylist()
            print(errno.errorcode[error.errno], os.listdir(sys.argv[1]), kept)
"""


def test_a_full_disk(run_on_small_disk):
    result = run_on_small_disk(FULL)
    assert (result.stdout, result.stderr) == (f"ENOSPC ['saved'] {OLD}\n" * 4, "")


@pytest.mark.parametrize("calls", [0, 1, 2])
@pytest.mark.parametrize("step", ["unlink", "rmdir"])
def test_ctrl_c_while_the_replaced_data_is_deleted(saved, publishing, monkeypatch, step, calls):
    remove, count = getattr(os, step), itertools.count()

    def interrupted(*arguments, **options):
        if next(count) == calls:
            raise KeyboardInterrupt
        remove(*arguments, **options)

    monkeypatch.setattr(os, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        dataset(NEW).save(saved, overwrite=True, progress=False)
    assert ids_at(saved) == NEW
    assert names(saved.parent) == ["saved"]

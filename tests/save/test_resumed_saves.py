"""A save that fails or is killed goes on from its finished shards."""

import errno
import fcntl
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from padwise import Dataset, Stream
from padwise._cli.main import main
from padwise._data import cache, tokenize
from padwise._errors import WrongSoFar
from padwise._save import folder, journal, staging
from padwise._stream import pack

pytestmark = pytest.mark.filterwarnings("error:an unfinished save", "ignore:Megatron")

FORK = multiprocessing.get_context("fork")
ROWS = [[row % 1000] * (1 + row * 7 % 23) for row in range(3000)]
SMALL = {"max_shard_size": "30KB", "progress": False}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").mkdir()
    for part in range(6):
        table = pa.table({"input_ids": ROWS[500 * part : 500 * (part + 1)]})
        pq.write_table(table, tmp_path / "in" / f"{part}.parquet", row_group_size=100)
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "saved"


@pytest.fixture
def stop_after(monkeypatch):
    """Has the next save fail, or be killed, once it has finished some shards."""

    def arm(shards, error=InterruptedError):
        def record(self, number, *others):
            real(self, number, *others)
            if number + 1 == shards:
                monkeypatch.setattr(journal.Journal, "record", real)
                raise error if error else os.kill(os.getpid(), signal.SIGKILL)

        monkeypatch.setattr(journal.Journal, "record", record)

    real = journal.Journal.record
    return arm


def ids_at(path):
    return Dataset(path).to_arrow()["input_ids"].to_pylist()


def in_child(function, *arguments):
    child = FORK.Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode


class Counting:
    rows = 0

    def __call__(self, batch):
        self.rows += len(batch)
        return batch


CHAINS = {
    "plain": lambda stream: stream,
    "shuffled": lambda stream: stream.shuffle(3, 200),
    "best fit": lambda stream: stream.pack(32, separator=1),
    "concat": lambda stream: stream.pack(50, strategy="concat", drop_last=True).shuffle(0, 64),
}
OPTIONS = [{}, {"format": "parquet"}, {"format": "megatron"}, {"num_shards": 3}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
@pytest.mark.slow
def test_a_stream_goes_on_without_reading_again(
    files, out, chain, options, stop_after, monkeypatch
):
    monkeypatch.setattr(pack, "_PACKS_A_WINDOW", 32)
    unbroken = chain(Stream(files, transform=Counting(), batch_size=50))
    unbroken.save(out.with_name("unbroken"), **SMALL, **options)
    for shards in (2, 6):
        stop_after(shards)
        broken = chain(Stream(files, transform=Counting(), batch_size=50))
        with pytest.raises(InterruptedError):
            broken.save(out, resume=True, **SMALL, **options)
        assert not out.exists()
    resumed = chain(Stream(files, transform=(read := Counting()), batch_size=50))
    resumed.save(out, resume=True, **SMALL, **options)
    assert Dataset(out).to_arrow() == Dataset(out.with_name("unbroken")).to_arrow()
    assert 0 < read.rows < len(ROWS) * 0.6
    assert getattr(resumed, "report", None) == getattr(unbroken, "report", None)
    assert sorted(os.listdir(out.parent)) == ["saved", "unbroken"]


@pytest.mark.parametrize("options", [{}, {"num_shards": 5}], ids=str)
def test_a_dataset_keeps_the_very_shards(out, options, stop_after):
    data = Dataset({"input_ids": ROWS}).shuffle(0)
    stop_after(3)
    with pytest.raises(InterruptedError):
        data.save(out, resume=True, **SMALL, **options)
    kept = {path.stat().st_ino for path in out.parent.glob(".*/shards/first-*")}
    data.save(out, resume=True, **SMALL, **options)
    assert len(kept & {path.stat().st_ino for path in out.iterdir()}) == 3
    assert Dataset(out).to_arrow() == data.to_arrow()
    assert main(["inspect", str(out), "--verify"]) == 0


def test_types_that_widen_after_the_break_reach_the_kept_shards(out, stop_after):
    def batches():
        for start in range(0, 3000, 100):
            score = [0.5 if start == 2900 else 1] * 100
            yield {"input_ids": ROWS[start : start + 100], "score": score}

    stop_after(2)
    with pytest.raises(InterruptedError):
        Stream(batches).save(out, resume=True, **SMALL)
    Stream(batches).save(out, resume=True, **SMALL)
    assert Dataset(out).to_arrow() == pa.Table.from_batches(
        batch.cast(Dataset(out).schema) for batch in Stream(batches).batches()
    )
    assert Dataset(out).schema.field("score").type == pa.float64()


def plus(amount):
    return lambda batch: {
        "input_ids": [[id + amount for id in row] for row in batch[0].to_pylist()]
    }


@pytest.mark.parametrize("change", ["file", "option", "stage", "epoch", "name", "function"])
@pytest.mark.slow
def test_anything_else_starts_afresh_and_says_so(files, out, change, stop_after):
    def save(path, change=None, **options):
        transform = Counting() if change == "name" else plus(change == "function")
        stream = Stream(files, transform=transform).shuffle(int(change == "stage"), 100)
        stream.set_epoch(int(change == "epoch"))
        stream.save(path, format="parquet" if change == "option" else "arrow", **SMALL, **options)

    stop_after(2)
    with pytest.raises(InterruptedError):
        save(out, resume=True)
    if change == "file":
        (files / "2.parquet").write_bytes((files / "2.parquet").read_bytes())
    with pytest.warns(UserWarning, match="starts afresh"):
        save(out, change, resume=True)
    save(out.with_name("unbroken"), change)
    assert ids_at(out) == ids_at(out.with_name("unbroken"))
    assert sorted(os.listdir(out.parent)) == ["saved", "unbroken"]


def columns_of(name, ending, rows=None):
    return lambda batch: {
        "input_ids": batch[0][:rows],
        name: ["x" * 200 + ending] * len(batch[0][:rows]),
    }


@pytest.mark.parametrize("changed", [("other", "z"), ("text", "y"), ("text", "z", 3)], ids=str)
def test_a_changed_function_shows_in_the_last_row(files, out, changed, stop_after):
    def stream(*options):
        rows = Stream(files / "0.parquet", transform=columns_of(*options))
        return rows.map_batches(lambda batch: batch, batch_size=70)

    stop_after(2)
    with pytest.raises(InterruptedError):
        stream("text", "z").save(out, resume=True, **SMALL)
    with pytest.warns(UserWarning, match="starts afresh"):
        stream(*changed).save(out, resume=True, **SMALL)
    expected = pa.Table.from_batches(stream(*changed).batches())
    assert Dataset(out).to_arrow().to_pydict() == expected.to_pydict()


def test_a_destination_that_is_refused_at_the_end_costs_no_shard(files, out):
    class Logging(Counting):
        def __call__(self, batch):
            if logs:
                out.mkdir(exist_ok=True)
                (out / "log.txt").touch()
            return super().__call__(batch)

    logs = True
    with pytest.raises(FileExistsError, match=r"log\.txt"):
        Stream(files, transform=Logging()).save(out, resume=True, **SMALL)
    (out / "log.txt").unlink()
    logs = False
    Stream(files, transform=(read := Logging())).save(out, resume=True, **SMALL)
    assert ids_at(out) == ROWS
    assert read.rows <= 500


def test_dictionaries_that_cannot_be_joined(tmp_path, out):
    words, kind = [f"word {row}" for row in range(600)], pa.dictionary(pa.int8(), pa.string())
    schema, path = pa.schema({"word": kind}), str(tmp_path / "words.arrow")
    with pa.ipc.new_stream(path, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as file:
        for start in range(0, len(words), 100):
            file.write(pa.record_batch([pa.array(words[start : start + 100], kind)], schema))
    Stream(path).save(out, **SMALL)
    assert Dataset(out).to_arrow()["word"].to_pylist() == words
    assert Dataset(path, cache_dir=tmp_path / "cache").to_arrow()["word"].to_pylist() == words


@pytest.mark.parametrize(("resume", "error"), [(False, InterruptedError), (True, WrongSoFar)])
def test_shards_are_not_kept_unasked_or_if_they_may_be_wrong(files, out, resume, error, stop_after):
    stop_after(2, error)
    with pytest.raises(error):
        Stream(files).save(out, resume=resume, **SMALL)
    assert os.listdir(out.parent) == []


def test_without_hard_links(files, out, stop_after, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    stop_after(2)
    with pytest.raises(InterruptedError):
        Stream(files).save(out, resume=True, **SMALL)
    Stream(files).save(out, resume=True, **SMALL)
    assert (ids_at(out), os.listdir(out.parent)) == (ROWS, ["saved"])


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_kills_at_random_moments_lose_no_finished_shard(files, out, options):
    def save(last):
        operations = count()

        def kill(event, _):
            if event.startswith(("open", "os.", "fcntl.")) and next(operations) == last:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill)
        Stream(files).save(out, resume=True, overwrite=True, **SMALL, **options)

    def finished():
        records = (path for path in out.parent.glob(".*/shards/*.record") if path.stat().st_size)
        return {path.name: json.loads(path.read_text())["checksum"] for path in records}

    rng, before, kills = random.Random(0), {}, 0
    while in_child(save, rng.randrange(20 + 15 * kills)) and not out.exists():
        assert before.items() <= finished().items()
        before, kills = finished(), kills + 1
    assert kills > 5
    assert before
    assert ids_at(out) == ROWS


FULL = """
import errno, os, pathlib, sys
import numpy as np
import padwise

path, ballast = sys.argv[1] + "/saved", sys.argv[1] + "/ballast"
data = padwise.Dataset({"input_ids": np.random.default_rng(0).integers(0, 2**60, (90, 1000))})
with open(ballast, "wb") as file:
    file.write(bytes(600_000))
try:
    data.save(path, max_shard_size="100KB", resume=True, progress=False)
except OSError as error:
    print(errno.errorcode[error.errno], os.path.exists(path))
os.remove(ballast)
kept = {path.stat().st_ino for path in pathlib.Path(sys.argv[1]).rglob("*")}
data.save(path, max_shard_size="100KB", resume=True, progress=False)
shards = {entry.inode() for entry in os.scandir(path)}
print(len(kept & shards), padwise.Dataset(path)[89] == data[89], os.listdir(sys.argv[1]))
"""


@pytest.mark.slow
def test_a_full_disk(run_on_small_disk):
    result = run_on_small_disk(FULL)
    assert (result.stdout, result.stderr) == ("ENOSPC False\n4 True ['saved']\n", "")


@pytest.fixture
def tokenized_rows(monkeypatch):
    """The number of rows in each call of the engine."""
    counts, encode = [], tokenize.TaskRun.encode

    def counted(self, names, columns, describe):
        counts.append(len(columns["first"]))
        return encode(self, names, columns, describe)

    monkeypatch.setattr(tokenize.TaskRun, "encode", counted)
    return counts


@pytest.mark.slow
def test_the_command_line_does_the_other_three_shards(
    tmp_path, out, gpt2, stop_after, tokenized_rows, capsys
):
    for part in range(6):
        lines = (f"Line {row} of part {part}.\n" for row in range(500))
        (tmp_path / f"{part}.txt").write_text("".join(lines))
    command = ["tokenize", f"{tmp_path}/*.txt", str(out), "--tokenizer", gpt2.name_or_path]
    command += ["--max-shard-size", "8500"]
    stop_after(3, error=None)
    assert in_child(main, command) == -signal.SIGKILL
    stop_after(0)
    assert main([*command, "--resume"]) == 0
    assert sum(tokenized_rows) <= 2000
    expected = Dataset(f"{tmp_path}/*.txt").tokenize(gpt2, progress=False)
    assert Dataset(out).to_arrow() == expected.to_arrow()
    assert capsys.readouterr().out.split()[-4:] == [
        "rows",
        "3,000",
        "tokens",
        f"{expected.lengths().sum():,}",
    ]


@pytest.mark.slow
def test_a_cache_entry_goes_on(tmp_path, gpt2, stop_after, tokenized_rows, monkeypatch):
    monkeypatch.setattr(folder, "_CACHE_SHARD_BYTES", 10_000)
    (tmp_path / "a.txt").write_text("".join(f"Line {row}.\n" for row in range(3000)))

    def opened():
        return Dataset(tmp_path / "a.txt", cache_dir=tmp_path / "cache")

    for step in (opened, lambda: opened().tokenize(gpt2, progress=False)):
        stop_after(2)
        with pytest.raises(InterruptedError):
            step()
        tokenized_rows.clear()
        result = step()
    assert 0 < sum(tokenized_rows) < 1500
    assert (
        result.to_arrow() == Dataset(tmp_path / "a.txt").tokenize(gpt2, progress=False).to_arrow()
    )


@pytest.mark.parametrize("is_other_machine", [False, True])
@pytest.mark.parametrize("locks", ["within a node", "ENOLCK"])
def test_two_nodes_that_build_one_entry_both_get_it(tmp_path, locks, is_other_machine, monkeypatch):
    def flock(*_):
        if locks == "ENOLCK":
            raise OSError(errno.ENOLCK, "No locks available")

    def node(name):
        def make(_):
            yield from pa.table({"input_ids": ROWS[:10]}).to_batches()
            begun[name].set()
            assert begun[1].wait(30)
            assert len(list(tmp_path.glob(".*/shards/first-0"))) == 2 or name == 0
            both.wait(30)

        if is_other_machine:
            socket.gethostname = lambda: f"node {name}"
        if name:
            assert begun[0].wait(30)
        assert cache.cached(str(tmp_path), "test", None, make).rows == 10

    monkeypatch.setattr(fcntl, "flock", flock)
    begun, both = [FORK.Event(), FORK.Event()], FORK.Barrier(2)
    nodes = [FORK.Process(target=node, args=[name]) for name in range(2)]
    for each in nodes:
        each.start()
    for each in nodes:
        each.join()
    assert [each.exitcode for each in nodes] == [0, 0]
    assert not list(tmp_path.glob(".*"))


def test_a_save_goes_on_on_another_machine(files, out, stop_after, monkeypatch):
    stop_after(5, error=None)
    assert in_child(lambda: Stream(files, transform=Counting()).save(out, **SMALL)) != 0
    stop_after(0)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    Stream(files, transform=(read := Counting())).save(out, resume=True, **SMALL)
    assert (ids_at(out), read.rows < 2000) == (ROWS, True)
    # The first machine may still be at work, so its stage stays for a day.
    assert len(os.listdir(out.parent)) == 2
    monkeypatch.setattr(staging, "_SECONDS_IDLE", 0)
    Stream(files).save(out, overwrite=True, progress=False)
    assert os.listdir(out.parent) == ["saved"]

"""Errors, endings and forks, while threads are at work."""

import json
import signal
import threading

import pytest

from loading_samples import (
    dataset,
    documents,
    finish,
    row_numbers,
    run_python,
    start_python,
    table,
    threads_end,
    write_files,
)
from padwise import Collator, DataError, Dataset, Loader, Stream


def failing_at_row_6(error):
    def check(rows):
        if rows[0]["input_ids"][0] == 700:
            raise error from KeyError("the cause")
        return rows

    def source():
        return (table([row["input_ids"]]) for each in dataset(20) for row in check([each]))

    def transform(batch):
        check(batch.to_pylist())
        return batch

    return {
        "collate_fn": (dataset(20), lambda rows: Collator()(check(rows))),
        "source": (Stream(source), None),
        "transform": (Stream(dataset(20), transform=transform, batch_size=1, num_threads=3), None),
    }


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("place", ["collate_fn", "source", "transform"])
@pytest.mark.parametrize("kind", [ZeroDivisionError, StopIteration, SystemExit])
def test_an_error_reaches_the_consumer_in_its_turn_with_its_cause(kind, place, prefetch):
    error = kind("the error")
    loader = Loader(*failing_at_row_6(error)[place], batch_size=2, prefetch=prefetch)
    batches = iter(loader)
    assert row_numbers([next(batches) for _ in range(3)]) == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(RuntimeError if kind is StopIteration else kind) as caught:
        next(batches)
    assert error in (caught.value, caught.value.__cause__)
    assert isinstance(error.__cause__, KeyError)
    assert json.loads(loader.state_dict()["place"])["steps"] == 3
    threads_end()


def test_the_batches_before_a_bad_row_are_delivered():
    batches = iter(Loader(Dataset(table([*documents(40), None])), batch_size=1))
    assert row_numbers([next(batches) for _ in range(40)]) == [[row] for row in range(40)]
    with pytest.raises(DataError, match="row 40"):
        next(batches)


def test_an_error_in_a_transform_names_its_rows(tmp_path):
    stream = Stream(write_files(tmp_path, [5]), transform=lambda batch: batch["text"])
    with pytest.raises(KeyError, match="while transforming rows 0 to 4 of .*0000.parquet"):
        list(stream)


@pytest.mark.parametrize(
    "use", [iter, Stream.batches, lambda stream: Loader(stream.shuffle(0, 8).pack(9), batch_size=2)]
)
def test_break_ends_the_threads_and_closes_the_source(use):
    closed = threading.Event()

    def endless():
        try:
            while True:
                yield table(documents(50))
        finally:
            closed.set()

    for _ in use(Stream(endless, num_threads=2, lookahead="100kB")):
        break
    threads_end()
    assert closed.is_set()


def test_break_does_not_wait_for_a_call_that_is_stuck():
    released, calls = threading.Event(), []

    def transform(batch):
        calls.append(len(calls) == 0 or released.wait(20))
        return batch

    for _ in Loader(Stream(dataset(9), transform=transform, batch_size=1), batch_size=1):
        break
    released.set()
    threads_end()
    assert calls in ([True], [True, True])


PROGRAM = """
    import sys, time, padwise
    path, tensors, ending = sys.argv[1:]
    calls = []
    def transform(batch):
        calls.append(None)
        if ending == "stalls" and len(calls) > 1:
            time.sleep(3600)
        return batch
    stream = padwise.Stream([path] * 500, transform=transform, num_threads=1 + (ending != "stalls"))
    loader = padwise.Loader(stream, padwise.Collator(return_tensors=tensors), batch_size=1000)
    batches = iter(loader)
    for batch in batches:
        print("read", flush=True)
        if ending == "breaks":
            break
        if ending == "raises":
            raise KeyError("its own")
        if ending == "exits":
            sys.exit(7)
"""


@pytest.mark.parametrize(
    ("tensors", "ending", "expected"),
    [("np", "breaks", 0), ("np", "raises", 1), ("np", "exits", 7), ("pt", "exits", 7)],
)
@pytest.mark.slow
def test_a_process_that_leaves_in_mid_pass_keeps_its_exit_code(tmp_path, tensors, ending, expected):
    [path] = write_files(tmp_path, [20_000], chunk=5000)
    code, output, errors = finish(start_python(PROGRAM, path, tensors, ending))
    assert (code, output) == (expected, "read\n")
    assert errors.endswith("KeyError: 'its own'\n") if ending == "raises" else not errors


@pytest.mark.slow
def test_ctrl_c_ends_a_process_that_waits_for_a_batch(tmp_path):
    [path] = write_files(tmp_path, [2000], chunk=1000)
    # A process started in the background may inherit an order to ignore the signal.
    listen = "\n    import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start_python(listen + PROGRAM, path, "np", "stalls")
    assert process.stdout.readline() == "read\n"
    process.send_signal(signal.SIGINT)
    code, _, errors = finish(process, 30)
    assert code == -signal.SIGINT
    assert errors.endswith("KeyboardInterrupt\n")


def test_a_forked_child_can_begin_a_pass_but_not_go_on_with_its_parent_s(tmp_path):
    code = """
        import os, sys, padwise
        collator = padwise.Collator(return_tensors="np")
        loader = padwise.Loader(padwise.Stream(sys.argv[1]), collator, batch_size=1)
        batches = iter(loader)
        next(batches)
        if os.fork() == 0:
            try:
                list(batches)
            except RuntimeError as error:
                print("forked" in str(error), len(list(loader)))
            sys.exit()
        print(os.wait()[1], len(list(batches)))
    """
    write_files(tmp_path, [100] * 3)
    assert run_python(code, tmp_path).split() == ["True", "300", "0", "299"]


@pytest.mark.slow
def test_kept_batches_and_many_shards_hold_no_file_descriptors(tmp_path):
    code = """
        import resource, sys, padwise
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        collator = padwise.Collator(return_tensors="np")
        for data in (padwise.Dataset(sys.argv[1]), padwise.Stream(sys.argv[1])):
            kept = list(padwise.Loader(data, collator, batch_size=1, shuffle=True))
            print(len({batch["input_ids"][0, 0] for batch in kept}))
    """
    write_files(tmp_path, [2] * 1000, ".arrow")
    assert run_python(code, tmp_path).split() == ["2000", "2000"]

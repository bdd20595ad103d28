import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from loading_samples import run_python
from padwise import Collator, DataError, Dataset

LENGTHS = np.random.default_rng(0).integers(1, 400, 5000)
#: From one row to several megabytes, which the core shares with its second thread.
SIZES = [1, 8, 64, 1200]


@pytest.fixture
def collate_and_check():
    """Each row holds its own index, so any mix-up of buffers shows."""
    offsets = np.concatenate([[0], np.cumsum(LENGTHS)]).astype(np.int32)
    rows = pa.ListArray.from_arrays(offsets, np.repeat(np.arange(len(LENGTHS)), LENGTHS))
    data = Dataset(pa.chunked_array(rows[start : start + 100] for start in range(0, 5000, 100)))
    collator = Collator(pad_value=-1, return_tensors="np")

    def run(seed):
        indices = np.random.default_rng(seed).integers(len(data), size=SIZES[seed % len(SIZES)])
        batch = collator(data.__getitems__(indices))
        real = np.arange(LENGTHS[indices].max()) < LENGTHS[indices, None]
        ids = np.where(real, indices[:, None], -1)
        return np.array_equal(batch["input_ids"], ids) and np.array_equal(
            batch["attention_mask"], real
        )

    return run


def test_many_threads_share_a_collator_and_a_dataset(collate_and_check):
    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(collate_and_check, range(800)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
def test_forking_while_other_threads_collate(collate_and_check):
    done = threading.Event()

    def keep_collating():
        while not done.is_set():
            assert all(map(collate_and_check, range(len(SIZES))))

    def exit_code_of_a_child():
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if all(map(collate_and_check, range(8))) else 1)
        finally:
            os._exit(2)

    collate_and_check(0)
    with ThreadPoolExecutor(3) as threads:
        running = [threads.submit(keep_collating) for _ in range(3)]
        try:
            assert [exit_code_of_a_child() for _ in range(25)] == [0] * 25
        finally:
            done.set()
        for each in running:
            each.result()


@pytest.mark.parametrize("bad_rows", [[0], [1999], [700, 1500]])
def test_a_large_batch_reports_its_first_bad_row(bad_rows):
    ids = np.ones((2000, 512), np.int64)
    ids[bad_rows, -1] = 2**40
    for _ in range(20):
        with pytest.raises(DataError, match=f"'input_ids', row {bad_rows[0]}:"):
            Collator(dtype="int32")({"input_ids": ids})


THREADS_AFTER_A_LARGE_BATCH = """
import pathlib, time, numpy, padwise
try:
    padwise.pad_batch({"x": numpy.ones((1000, 500), int)}, return_tensors="np")
except ValueError as error:
    print(error)
time.sleep(0.2)  # a thread names itself once it runs
names = [it.read_text() for it in pathlib.Path("/proc/self/task").glob("*/comm")]
print(names.count("padwise-fill\\n"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads from /proc")
@pytest.mark.parametrize(
    ("omp", "own", "expected"),
    [
        ("1", "", "0"),
        ("1,4", "", "0"),
        ("1", "2", "1"),
        ("8", "1", "0"),
        ("1", "many", 'PADWISE_NUM_THREADS must be a positive whole number, not "many"\n0'),
    ],
)
@pytest.mark.slow
def test_the_environment_limits_the_threads(omp, own, expected):
    output = run_python(THREADS_AFTER_A_LARGE_BATCH, OMP_NUM_THREADS=omp, PADWISE_NUM_THREADS=own)
    assert output.strip() == expected

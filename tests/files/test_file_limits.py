"""The limits on JSON sit above real use, and refuse without exhausting memory."""

import json
import subprocess
import sys

import pyarrow as pa
import pytest
from file_samples import both_readers, json_lines, write

from padwise import DataError

# The cap comes after the imports and a first read, so that it bounds the reading alone.
CAPPED = """
import resource, sys
import padwise

padwise.Dataset(sys.argv[1])
used = int(open("/proc/self/status").read().partition("VmData:")[2].split()[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29, resource.RLIM_INFINITY))
for path in sys.argv[2:]:
    try:
        padwise.Dataset(path)
    except padwise.DataError as error:
        print(error)
"""


def endless(start, filler):
    """A small file that decompresses to `start` and then 16 GiB of `filler`."""
    frames = [pa.compress(text, "zstd", asbytes=True) for text in (start, filler * 2**23)]
    return frames[0] + frames[1] * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
@pytest.mark.slow
def test_oversized_input_is_refused_under_a_memory_cap(tmp_path):
    cases = [
        (endless(b'{"x": [1]}\n{"x": [', b"1,"), "line 2: is longer than 128 MiB"),
        (endless(b'[{"x": "', b"ab"), "longer than 128 MiB"),
        ('{"x": ' + "[" * 10**6 + "]" * 10**6 + "}", "line 1: is nested more than 32"),
        ('{"x": [1]}\n' * 20 + '{"x": ' * 10**6, "line 21: is nested more than 32"),
        ("[" * 10**6, "line 1: is nested more than 32"),
        (json_lines({f"k{at}": at} for at in range(50_000)), "line 1001: brings the number"),
        (json_lines({"x": {f"k{at}": at}} for at in range(50_000)), "more than 1,000 different"),
    ]
    paths = [write(tmp_path / f"{at}.json", content) for at, (content, _) in enumerate(cases)]
    command = [sys.executable, "-c", CAPPED, write(tmp_path / "a.jsonl", json_lines()), *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line, (_, expected) in zip(result.stdout.splitlines(), cases, strict=True):
        assert expected in line


@both_readers
def test_nesting_up_to_the_limit_is_read(read, tmp_path):
    def nested(depth):
        return '{"input_ids": [1], "x": ' + '{"x": ' * (depth - 1) + "1" + "}" * depth

    assert read.rows(write(tmp_path / "a.jsonl", nested(32))) == [json.loads(nested(32))]
    with pytest.raises(DataError, match="line 1: column 'x' is nested more than 32"):
        read.rows(write(tmp_path / "b.jsonl", nested(33)))

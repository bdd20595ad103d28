"""Escape codes in the names of files and columns never reach the terminal."""

import logging
import traceback

import pytest
from file_samples import both_readers, write

from padwise import DataError, Dataset, pad_batch
from padwise._util.messages import warn

NAME = "a\x1b[2J\x9b\u202e\rb"
SHOWN = r"a\x1b[2J\x9b\u202e\rb"


def printed(caught):
    """The error as Python prints it, with the errors that caused it."""
    text = "".join(traceback.format_exception(caught.value))
    assert text.replace("\n", "").isprintable()
    return text


@both_readers
@pytest.mark.parametrize(
    ("extension", "content"),
    [("jsonl", '{"x": 1}\n{'), ("csv", 'a,b\n"1'), ("parquet", b"PAR1\0"), ("txt", b"\xff")],
)
def test_a_broken_files_name_is_escaped(read, tmp_path, extension, content):
    with pytest.raises(DataError) as caught:
        read.rows(write(tmp_path / f"{NAME}.{extension}", content))
    assert SHOWN in printed(caught)


@both_readers
def test_a_name_in_a_message_of_pyarrow_is_escaped(read, tmp_path):
    paths = [write(tmp_path / f"{at}.parquet", [{NAME: cell}]) for at, cell in enumerate([1, "a"])]
    with pytest.raises(DataError) as caught:
        read.rows(paths)
    assert SHOWN in printed(caught)


def test_a_name_in_a_message_of_the_core_is_escaped():
    with pytest.raises(DataError) as caught:
        pad_batch({f"{NAME}input_ids": [[1, 2, 3]]}, max_length=2, return_tensors="np")
    assert SHOWN in printed(caught)


def test_a_name_in_a_value_error_is_escaped(tmp_path):
    with pytest.raises(ValueError, match="does not fit") as caught:
        Dataset.from_tokens(write(tmp_path / f"{NAME}.bin", b"ab"), dtype="uint16", separator=2**17)
    assert SHOWN in printed(caught)


def test_warnings_and_log_lines_are_escaped(caplog):
    with pytest.warns(UserWarning, match="a") as caught:
        warn(NAME)
    logging.getLogger("padwise").warning("%s at 100%%", NAME)
    assert [str(caught[0].message), *caplog.messages] == [SHOWN, f"{SHOWN} at 100%"]

"""Flat files of token ids: raw, after the header of llm.c, or as a NumPy array."""

import math
import struct
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from padwise._errors import DataError, escaped
from padwise._files.file import File, Part, TokenLayout, cut_off, require_in_file
from padwise._files.formats.format import ColumnChoice, Format, RecordBatches, SchemaAndBatches
from padwise._files.formats.megatron import MAGIC as MEGATRON_MAGIC
from padwise._files.formats.unreadable import LFS_POINTER
from padwise._files.storage.content import Content
from padwise._schema.names import INPUT_IDS
from padwise._util import Integers
from padwise._util.messages import option, warn

#: The token type of an llm.c file, by the magic number and version that start its header. The
#: number of tokens follows them, and zeros pad the header to 256 int32 values.
_LLM_C = {struct.pack("<ii", 20240520, 1): "uint16", struct.pack("<ii", 20240801, 7): "uint32"}
_LLM_C_HEADER = 1024
#: The first bytes of other formats. Each is too long to occur in token ids by chance.
_NOT_TOKENS = {
    MEGATRON_MAGIC: "Megatron's index",
    b"ARROW1": "an Arrow file",
    b"PAR1\x15": "Parquet",
    LFS_POINTER: "a Git LFS pointer",
}
_SEARCHED_AT_ONCE = 2**20


class FlatTokens(Format):
    name = "flat tokens"
    may_be_mapped = True

    def recognizes(self, content: Content) -> bool:
        return content.file.layout is not None

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        return [Part(content.file, content.file.size, first_row=0, format=self.name)]

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        file, layout = content.file, content.file.layout
        assert layout is not None
        require_in_file(file, columns, [INPUT_IDS])
        tokens = _tokens(file, content.mapped().read_buffer(), layout.dtype)
        values = pa.array(tokens.reshape(-1))
        schema = pa.schema([(INPUT_IDS, pa.large_list(values.type))])

        def batches() -> RecordBatches:
            """Finds the rows lazily, so that a caller that wants only the schema scans nothing."""
            rows = pa.LargeListArray.from_arrays(_offsets(file, tokens, layout), values)
            yield pa.record_batch([rows], schema=schema)

        return schema, batches()

    def is_mapped(self, file: File, batch: pa.RecordBatch) -> bool:
        return True


def _tokens(file: File, stored: pa.Buffer, given: str | None) -> NDArray[Any]:
    """Returns the ids in `stored` without a copy. `given` is the dtype that the user gave."""
    head = stored[: 2**16].to_pybytes()
    for magic, what in _NOT_TOKENS.items():
        if head.startswith(magic):
            raise DataError(f"{file.name} is {what}, and not a flat file of tokens")
    if file.name.endswith((".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", ".npz")):
        raise DataError(f"{file.name} is compressed, so it cannot be mapped; unpack it first")
    start, dtype, shape = _header(file, head)
    dtype_option = option("dtype", "--dtype")
    if dtype is None and given is None:
        raise DataError(f"{file.name} has no header, so give its {dtype_option}, such as uint16")
    if dtype and given not in (None, dtype):
        raise DataError(
            f"{file.name} says that it holds {dtype}, not {given}; leave {dtype_option} out"
        )
    width = np.dtype(dtype or given).itemsize
    if shape is None and file.size % width:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, which are no whole number of {given}; "
            f"it is cut off, or {dtype_option} is wrong"
        )
    if shape is not None and file.size != (size := start + width * math.prod(shape)):
        raise cut_off(file, f"it has {file.size:,} bytes, and its header says {size:,}")
    tokens = np.frombuffer(stored[start:], dtype or given)
    return tokens if shape is None else tokens.reshape(shape)


def _header(file: File, head: bytes) -> tuple[int, str | None, tuple[int, ...] | None]:
    """Returns the size of the header, and the dtype and shape that it gives.

    A file without a header gives `(0, None, None)`.
    """
    if dtype_name := _LLM_C.get(head[:8]):
        return _LLM_C_HEADER, dtype_name, (int.from_bytes(head[8:12], "little"),)
    if any(head[:4] == known[:4] for known in _LLM_C):
        raise DataError(f"{file.name} has a version of llm.c's format that padwise does not know")
    if not head.startswith(npy.MAGIC_PREFIX):
        return 0, None, None
    try:
        # NumPy's mapping holds a file descriptor open, so it is used only to read the header.
        array = np.load(file.name, mmap_mode="r")
    except (ValueError, SyntaxError, TokenError) as error:
        raise cut_off(file, str(error)) from None
    dtype, shape, is_by_columns = array.dtype, array.shape, not array.flags.c_contiguous
    if dtype.kind not in "iu" or not dtype.isnative or len(shape) not in (1, 2) or is_by_columns:
        order = ", column by column" if is_by_columns else ""
        raise DataError(
            f"{file.name} holds {dtype} of shape {list(shape)}{order}; token ids must be "
            "little-endian integers, end to end or row by row"
        )
    return array.offset, dtype.name, shape


def _offsets(file: File, tokens: NDArray[Any], layout: TokenLayout) -> Integers:
    """Returns the offsets at which each row starts and the last one ends.

    A row ends after each separator or, if no separator is given, with each row of a 2-D array. Rows
    longer than `layout.length` are then cut: with a length of 4, 10 tokens become rows of 4, 4 and
    2.
    """
    ends = [np.array([0, tokens.size])]
    if layout.separator is not None:
        ends.append(_after_separators(file, tokens.reshape(-1), layout.separator))
    elif tokens.ndim == 2:
        ends.append(np.arange(len(tokens)) * tokens.shape[1])
    elif layout.length is None:
        raise ValueError(
            f"nothing says where the rows of {escaped(file.name)} end; give "
            + option("separator= or length=", "--row-end or --row-length")
        )
    bounds = np.unique(np.concatenate(ends))
    if layout.length is None:
        return bounds
    pieces = -(-np.diff(bounds) // layout.length)
    before = np.cumsum(pieces) - pieces
    within = np.arange(pieces.sum()) - np.repeat(before, pieces)
    return np.append(np.repeat(bounds[:-1], pieces) + within * layout.length, bounds[-1])


def _after_separators(file: File, tokens: NDArray[Any], separator: int) -> Integers:
    """Returns the index that follows each occurrence of `separator` in `tokens`."""
    if separator > np.iinfo(tokens.dtype).max:
        raise ValueError(
            f"the separator {separator} does not fit {escaped(file.name)}, of {tokens.dtype}"
        )
    found = [
        np.flatnonzero(tokens[start : start + _SEARCHED_AT_ONCE] == separator) + start + 1
        for start in range(0, len(tokens), _SEARCHED_AT_ONCE)
    ]
    if len(tokens) and not any(map(len, found)):
        warn(
            f"the separator {separator} is nowhere in {file.name}, so that is one document; "
            f"check it, and the type {tokens.dtype}"
        )
    return np.concatenate([np.empty(0, np.int64), *found])

"""Stores given values in a random one of the many ways that Arrow allows."""

import itertools

import numpy as np
import pyarrow as pa

INTEGERS = [pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint64()]
LISTS = ["list", "large_list", "list_view", "large_list_view"]
#: Sits under nulls and outside slices. It must never reach an output.
JUNK = 99


def random_column(rng, rows, depth=1, types=INTEGERS):
    """`rows` in chunks of random sizes, empty ones included."""
    kinds, type = [rng.choice(LISTS) for _ in range(depth)], rng.choice(types)
    cuts = [0, *sorted(rng.randint(0, len(rows)) for _ in range(rng.randint(0, 3))), len(rows)]
    chunks = itertools.pairwise(cuts)
    return pa.chunked_array([sliced(rng, rows[start:end], kinds, type) for start, end in chunks])


def random_table(rng, rows):
    """Each column is chunked and laid out in its own way."""
    signed = {"labels": INTEGERS[:4], "attention_mask": [*INTEGERS, pa.bool_()]}
    return pa.table(
        {
            name: random_column(rng, [row[name] for row in rows], 1, signed.get(name, INTEGERS))
            for name in rows[0]
        }
    )


def sliced(rng, items, kinds, type):
    before, after = junk(rng, kinds), junk(rng, kinds)
    return stored(rng, before + items + after, kinds, type).slice(len(before), len(items))


def junk(rng, kinds):
    return [junk(rng, kinds[1:]) if kinds else JUNK for _ in range(rng.randint(0, 2))]


def stored(rng, items, kinds, type):
    nulls = np.array([item is None for item in items], bool)
    if not kinds:
        values = np.array([JUNK if item is None else item for item in items], np.int64)
        return pa.array(values.astype(type.to_pandas_dtype()), mask=nulls)
    items = [junk(rng, kinds[1:]) if item is None else item for item in items]
    is_view, offset_type = "view" in kinds[0], np.int64 if "large" in kinds[0] else np.int32
    order = rng.sample(range(len(items)), len(items)) if is_view else range(len(items))
    members, starts = [], np.zeros(len(items), offset_type)
    for index in order:
        starts[index] = len(members)
        members += items[index] + (junk(rng, kinds[1:]) if is_view else [])
    child = sliced(rng, members, kinds[1:], type)
    if is_view:
        extents = [starts, np.array(list(map(len, items)), offset_type)]
    else:
        extents = [np.append(starts, len(members)).astype(offset_type)]
    new_type = getattr(pa, kinds[0].replace("list", "list_") if kinds[0] == "list" else kinds[0])
    buffers = [pa.array(~nulls).buffers()[1], *map(pa.py_buffer, extents)]
    return pa.Array.from_buffers(new_type(child.type), len(items), buffers, children=[child])


def raw_list(offsets, values, type=None):
    """A list array whose offsets are not checked."""
    values = pa.array(values, type)
    honest = np.zeros(len(offsets), np.int32)
    buffers = [None, pa.py_buffer(honest)]
    array = pa.Array.from_buffers(
        pa.list_(values.type), len(offsets) - 1, buffers, children=[values]
    )
    honest[:] = offsets
    return array

"""Collating and packing on plain lists, written to be obviously right and nothing else."""

from itertools import accumulate, chain

import numpy as np

IGNORE = -100
COMPANION_PADS = {
    "attention_mask": 0,
    "token_type_ids": 0,
    "completion_mask": 0,
    "assistant_masks": 0,
    "special_tokens_mask": 1,
}


def lists(batch):
    """A batch with its tensors as lists."""
    if isinstance(batch, dict):
        return {key: lists(value) for key, value in batch.items()}
    return batch.tolist() if hasattr(batch, "tolist") else batch


def cut(row, options):
    row, limit = row or [], options.get("max_length")
    if limit is None or len(row) <= limit:
        return row
    return row[-limit:] if options.get("truncation_side") == "left" else row[:limit]


def width_of(rows, options):
    longest = max(map(len, rows), default=0)
    width = options["max_length"] if options.get("padding") == "max_length" else longest
    multiple = options.get("pad_to_multiple_of") or 1
    return -(-width // multiple) * multiple


def pad(rows, value, options):
    """Cuts and pads `rows`. A None in a row is padding too."""
    rows = [[value if item is None else item for item in cut(row, options)] for row in rows]
    width = width_of(rows, options)
    if options.get("padding_side") == "left":
        return [[value] * (width - len(row)) + row for row in rows]
    return [row + [value] * (width - len(row)) for row in rows]


def mask(rows, options):
    return pad([[int(item is not None) for item in row or []] for row in rows], 0, options)


def pad_nested(rows, depth, value, options):
    """The values and mask of lists that nest `depth` deep, as arrays."""
    lines, shape = {(number,): row for number, row in enumerate(rows)}, [len(rows)]
    for _ in range(depth - 1):
        shape.append(max((len(line or []) for line in lines.values()), default=0))
        lines = {
            (*index, number): member
            for index, line in lines.items()
            for number, member in enumerate(line or [])
        }
    shape.append(width_of([cut(line, options) for line in lines.values()], options))
    values, ones = np.full(shape, value), np.zeros(shape, int)
    padded, masks = pad(lines.values(), value, options), mask(lines.values(), options)
    for index, line, line_mask in zip(lines, padded, masks, strict=True):
        values[index], ones[index] = line, line_mask
    return values, ones


def pad_frames(rows, depth, value, options):
    """Cuts and pads the first axis. The `depth` others are padded to the longest in any row."""
    frames, _ = pad_nested(rows, depth + 1, value, {})
    blank = np.full(frames.shape[2:], value).tolist()
    whole = [frames[at, : len(row)].tolist() for at, row in enumerate(rows)]
    return pad(whole, blank, options)


def collate(rows, **options):
    """Rows of `input_ids`, and any of its companions, `labels` and `seq_lengths`."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    if options.get("padding_free") or "packs" in options or "seq_lengths" in columns:
        return collate_packed(columns, options)
    batch = {"input_ids": pad(columns["input_ids"], options.get("pad_value", 0), options)}
    for name in columns.keys() & COMPANION_PADS.keys():
        batch[name] = pad(columns[name], COMPANION_PADS[name], options)
    if "labels" in columns:
        batch["labels"] = pad(columns["labels"], IGNORE, options)
    real = mask(columns["input_ids"], options)
    stored = batch.get("attention_mask", real)
    batch["attention_mask"] = real = (np.array(real, int) * np.array(stored, int)).tolist()

    if options.get("return_position_ids"):
        start = options.get("position_ids_start") or 0
        batch["position_ids"] = [
            [start + sum(row[:at]) if row[at] else 0 for at in range(len(row))] for row in real
        ]
    if options.get("objective"):
        follows_real = [[1, *row][:-1] for row in real]
        add_targets(batch, real, follows_real)
    return batch


def add_targets(batch, *gates):
    gates += tuple(
        batch.pop(name) for name in ("completion_mask", "assistant_masks") if name in batch
    )
    batch["labels"] = [
        [label if all(gate[row][at] for gate in gates) else IGNORE for at, label in enumerate(line)]
        for row, line in enumerate(batch.get("labels", batch["input_ids"]))
    ]


def collate_packed(columns, options):
    lengths = columns.pop("seq_lengths", None) or [[len(row)] for row in columns["input_ids"]]
    columns.pop("attention_mask", None)
    columns["document"] = [
        [(row, number) for number, length in enumerate(documents) for _ in range(length)]
        for row, documents in enumerate(lengths)
    ]
    options = {**options, "padding_side": "right"}
    if options.get("padding_free"):
        columns = {
            name: [list(chain(*(cut(row, options) for row in rows)))]
            for name, rows in columns.items()
        }
        options["max_length"] = None
    if packs := options.get("packs"):  # the rows that share each row of the batch
        width = width_of([cut(row, options) for row in columns["input_ids"]], options)
        columns = {
            name: [list(chain(*(cut(rows[row], options) for row in pack))) for pack in packs]
            for name, rows in columns.items()
        }
        options |= {"padding": "max_length", "max_length": width}
    pads = {**COMPANION_PADS, "input_ids": options.get("pad_value", 0), "labels": IGNORE}
    batch = {name: pad(rows, pads.get(name), options) for name, rows in columns.items()}

    documents = batch.pop("document")
    positions = [[line[:at].count(it) for at, it in enumerate(line)] for line in documents]
    flat, start = list(chain(*positions)), options.get("position_ids_start") or 0
    bounds = [at for at, position in enumerate(flat) if position == 0] + [len(flat)]
    numbers = iter(accumulate(position == 0 for position in flat))
    batch["position_ids"] = [[start + position for position in line] for line in positions]
    batch["seq_idx"] = [[next(numbers) - 1 for _ in line] for line in positions]
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = bounds
    batch["max_length_q"] = batch["max_length_k"] = max(np.diff(bounds), default=0)
    if options.get("objective"):
        add_targets(batch, documents, positions)
    batch["use_cache"] = False
    return batch


def concat(documents, length, drop_last=False):
    """Packs as lists of pieces of documents."""
    packs, room = [], 0
    for document in documents:
        while document:
            if not room:
                packs.append([])
                room = length
            piece, document = document[:room], document[room:]
            packs[-1].append(piece)
            room -= len(piece)
    return packs[:-1] if drop_last and room else packs


def pieces(documents, length, overflow):
    """What is left to pack once documents longer than `length` are dealt with."""
    if overflow == "split":
        return [row[at : at + length] for row in documents for at in range(0, len(row), length)]
    return [row[:length] for row in documents if row and (overflow != "drop" or len(row) <= length)]


def best_fit_decreasing(lengths, length):
    """The number of packs."""
    rooms = []
    for needed in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= needed), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((length if room is None else room) - needed)
    return len(rooms)

"""Plans packs from the lengths of documents, and decides which columns go into them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from padwise import _native
from padwise._data.packs import PackOptions, PackReport, Packs, is_packable
from padwise._data.project import plain, with_columns
from padwise._data.source_view import SourceView
from padwise._data.targets import count_targets, target_columns
from padwise._data.view import CACHED_BATCH_BYTES, View
from padwise._errors import DataError, RowError
from padwise._schema.choosing import require_columns
from padwise._schema.names import (
    ATTENTION_MASK,
    LABELS,
    SEQ_LENGTHS,
    is_named_as_media,
    is_named_as_tokens,
    may_mark_documents,
    may_mark_targets,
)
from padwise._schema.notes import note_of
from padwise._schema.roles import Column, main_column
from padwise._schema.types import storage_array
from padwise._util import Integers
from padwise._util.messages import columns_option, option, warn


def pack_view(
    view: View, options: PackOptions, columns: Sequence[str] | None = None, *, skip: int = 0
) -> View:
    """Returns a view of packs. With "concat", the first `skip` tokens are left out."""
    if view.packs:
        raise ValueError("this dataset is packed already; pack the one that it was made from")
    names = packable_columns(view, columns)
    _check_separator(view, options)
    _refuse_stored_padding(view)
    packs = _plan(view, options, names, skip)
    _leave_out(view, [name for name in view.fields if name not in names])
    is_cut = options.strategy == "best_fit" and options.overflow == "truncate"
    if is_cut and packs.report.tokens_dropped and _cuts_all_targets(view, names, options.length):
        split = option('overflow="split" or "drop"', "--overflow split or drop")
        warn(
            "packing cut every target from a document, which then adds nothing to the loss; "
            f"raise the length, or pass {split}"
        )
    rows = view if isinstance(view, SourceView) else plain(with_columns(view, names))
    if rows.order is not None:
        packs = replace(packs, rows=rows.order[packs.rows])
    return SourceView(rows.source, None, packs)


def _check_separator(view: View, options: PackOptions) -> None:
    """Refuses a separator that is no token, and the lack of one where lines would run together."""
    main, separator = _main(view), option("separator", "--separator")
    note = note_of(view.schema, main.name)
    size = max(note.vocabulary_size, default=None)
    if options.separator is not None and size is not None and options.separator >= size:
        raise DataError(
            f"{separator} is {options.separator}, but column {main.name!r} holds ids of a "
            f"vocabulary of {size:,}; pass one of those, such as the tokenizer's eos_token_id, or "
            "add the token before you tokenize"
        )
    if options.separator is None and note.lost_line_breaks and not options.boundaries:
        keep = option(
            'read_options={"keep_linebreaks": True}', "padwise tokenize --keep-linebreaks"
        )
        raise DataError(
            f"column {main.name!r} holds the lines or paragraphs of a text file without their "
            f"line breaks, so packing would run each into the next; pass a {separator}, or read "
            f"the file line by line with {keep}"
        )


def _refuse_stored_padding(view: View) -> None:
    """Refuses rows that a tokenizer has padded, since their padding would be packed as tokens."""
    main = _main(view)
    mask = view.columns.get(main.companion_key(ATTENTION_MASK))
    if mask is None or not (mask.leaf.is_numeric and mask.leaf.depth == 1):
        return
    first = 0
    for batch in with_columns(view, [mask.name]).batches(CACHED_BATCH_BYTES):
        rows = storage_array(batch.column(0))
        values = rows.flatten()
        if len(values) > values.null_count and not pc.min(values).as_py():
            is_padding = pc.equal(values.cast(pa.float64()), 0)
            row = first + pc.list_parent_indices(rows).filter(is_padding)[0].as_py()
            raise DataError(
                f"column {mask.name!r}, {view.describe_position(row)}: holds a 0, so the rows are "
                "stored with padding, which would be packed as tokens; tokenize without padding"
            )
        first += len(batch)


def _leave_out(view: View, names: Sequence[str]) -> None:
    """Reports the columns that cannot be packed. It is an error if a model would need one."""
    is_main_guessed, left_out = _main(view).basis == "guess", set(names)
    for column in view.columns.values():
        name = column.leaf.path[0]
        is_tokens = column.role == "tokens" and name != SEQ_LENGTHS
        is_ids = is_tokens and (column.is_text or is_main_guessed or is_named_as_tokens(name))
        is_labels = column.is_labels and column.leaf.is_numeric and column.leaf.depth > 0
        is_marker = column.leaf.depth > 0 and (may_mark_documents(name) or may_mark_targets(name))
        is_media = is_named_as_media(name) and column.leaf.kind != "null"
        if name in left_out and (is_ids or is_labels or is_marker or is_media):
            raise DataError(
                f"column {name!r} cannot be packed, since it does not have a number for each "
                f"token, and a model would need it; pad such rows in place of packing them, or "
                f"leave it out: open the data with {columns_option()}"
            )
    if names:
        warn(
            f"packing leaves out {', '.join(map(repr, names))}, since only columns with a number "
            f"for each token can be packed; opening the data with {columns_option()} saves reading "
            "them"
        )


def _cuts_all_targets(view: View, names: Sequence[str], length: int) -> bool:
    """Returns whether truncating to `length` takes all of the targets from some document."""
    main = _main(view)
    columns = [column for column in target_columns(view.columns, main) if column.name in names]
    if not columns:
        return False
    long = view.select(np.flatnonzero(view.token_counts(main) > length))
    for batch in with_columns(long, [column.name for column in columns]).batches(
        CACHED_BATCH_BYTES
    ):
        # Nothing predicts a document's first token.
        kept = count_targets(batch, columns, 1, length)
        cut = count_targets(batch, columns, length)
        if ((kept == 0) & (cut > 0)).any():
            return True
    return False


def document_lengths(view: View, separator: int | None) -> Integers:
    """Returns the tokens in each row, counting one separator for each row that is not empty."""
    lengths = view.token_counts(_main(view), allow_nulls=False)
    if separator is not None:
        np.add(lengths, 1, out=lengths, where=lengths > 0)
    return lengths


def packable_columns(view: View, required: Sequence[str] | None = None) -> list[str]:
    """Returns the names of the columns to pack, which have a value for each token of the main one.

    If `required` is given, exactly those columns are returned, and one that cannot be packed is an
    error.
    """
    main = _main(view)
    names, expected = [], None
    for column in view.columns.values():
        if not is_packable(column):
            continue
        if required is not None and column.name not in required:
            continue
        if column.masks_features and required is None and view.stored(column.leaf).has_nulls:
            continue
        if column is not main:
            expected = view.token_counts(main) if expected is None else expected
            if (differs := view.token_counts(column) != expected).any():
                is_own = column.ids == main.key and column.basis == "name"
                if required or is_own or column.key == (LABELS,):
                    row = view.describe_position(int(differs.argmax()))
                    raise DataError(
                        f"column {column.name!r}, {row}: its length differs from that of "
                        f"{main.name!r}, so they cannot be packed together; "
                        f"opening the data with {columns_option()} leaves a column out"
                    )
                continue
        names.append(column.name)
    return names if required is None else require_columns(names, required)


def _main(view: View) -> Column:
    """Returns the main token column, and raises `DataError` if it is nested."""
    main = main_column(view.columns)
    if main.token_depth or len(main.key) > 1:
        raise DataError(f"column {main.name!r} is nested, and only plain lists can be packed")
    return main


def _plan(view: View, options: PackOptions, names: Sequence[str], skip: int) -> Packs:
    """Has the core assign documents to packs. The result's `rows` are positions in `view`."""
    if options.boundaries and (SEQ_LENGTHS,) in view.columns:
        no_boundaries = option("boundaries=False", "--no-boundaries")
        raise DataError(
            f"the rows are packed already: packing them again would lose the boundaries in "
            f"{SEQ_LENGTHS!r}; pack the original documents, or pass {no_boundaries}"
        )
    main, lengths = _main(view), document_lengths(view, options.separator)
    if options.strategy == "concat":
        offsets, rows, starts, sizes = _native.concat(
            lengths, options.length, options.drop_last, skip
        )
    else:
        try:
            offsets, rows, starts, sizes = _native.best_fit(
                lengths, options.length, options.overflow, options.seed
            )
        except RowError as error:
            allow = option(
                'overflow="split", "truncate" or "drop"', "--overflow split, truncate or drop"
            )
            raise DataError(
                f"column {main.name!r}, {view.describe_position(error.row)}: {error.problem}; "
                f"{allow} allows it"
            ) from None
    tokens_in, kept = max(int(lengths.sum()) - skip, 0), int(sizes.sum())
    report = PackReport.of(len(lengths), len(sizes), tokens_in, kept, options.length)
    return Packs(offsets, rows, starts, sizes, options, report, tuple(names))

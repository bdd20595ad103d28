"""`padwise tokenize`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from padwise import _files, _save
from padwise._cli._text import print_saved
from padwise._errors import DataError
from padwise._schema import _columns
from padwise._stream._stream import Stream
from padwise._util._progress import with_progress
from padwise._util._sizes import parse_size

_ROWS_READ_AT_ONCE = 16_384


def run(options: Namespace) -> None:
    # Whatever can be refused is refused before the tokenizer is loaded.
    shard_size = parse_size(options.max_shard_size, "--max-shard-size")
    files = _files.find(options.sources, split=options.split, retries=_files.RETRIES)
    destination = _save.prepare(options.destination, options.overwrite)

    columns = options.columns and list(dict.fromkeys(options.columns))
    texts = Stream([file.url for file in files], columns=columns, batch_size=_ROWS_READ_AT_ONCE)
    tokenize = texts.tokenize_chat if options.chat else texts.tokenize
    column = options.column or ("messages" if options.chat else _columns.TEXT)
    tokenized = tokenize(_load(options.tokenizer), column, max_length=options.max_length)
    counts = {"rows": 0, "tokens": 0}

    def batches() -> Iterator[pa.RecordBatch]:
        with closing(tokenized.batches()) as made:
            for batch in with_progress(made, "Tokenizing", None) if options.progress else made:
                counts["rows"] += len(batch)
                counts["tokens"] += len(pc.list_flatten(batch[_columns.INPUT_IDS], recursive=True))
                yield batch
        if not counts["rows"]:
            raise DataError(f"{files[0].name} has no rows to tokenize")

    _save.save(
        batches,
        destination,
        schema=None,
        rows=None,
        format=options.format,
        max_shard_size=shard_size,
        num_shards=options.num_shards,
        overwrite=options.overwrite,
        progress=False,
    )
    print_saved(destination, {label: f"{count:,}" for label, count in counts.items()})


def _load(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ImportError("padwise tokenize needs transformers; install it with pip") from None
    return AutoTokenizer.from_pretrained(name)

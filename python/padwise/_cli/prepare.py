"""`padwise pack` and `padwise tokenize`, which read files and save a folder."""

from argparse import Namespace
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from padwise import _files, _save
from padwise._cli.sources import find_sources
from padwise._data.dataset import Dataset
from padwise._data.fragment import Fragment
from padwise._data.ipc import spool_in
from padwise._data.packs import PackOptions
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._errors import DataError
from padwise._schema.names import MESSAGES, TEXT
from padwise._schema.unify import with_same_columns
from padwise._stream.stream import Stream
from padwise._util.arguments import parse_size
from padwise._util.messages import escaped


def pack_files(options: Namespace) -> None:
    # The options and paths are checked first, so that a mistake is reported before the source is
    # read.
    packing = {field.name: getattr(options, field.name) for field in fields(PackOptions)}
    PackOptions(**packing)
    saving = _save_options(options)
    files = find_sources(options)
    destination = _save.prepare(options.destination, options.overwrite)

    columns = options.columns and list(dict.fromkeys(options.columns))
    data = _mapped(files, columns, destination.parent, options.progress)
    packed = data.pack(**packing)
    packed.save(destination, **asdict(saving))
    report = packed.report
    figures = {
        "rows in": f"{report.rows_in:,}",
        "rows out": f"{report.rows_out:,}",
        "tokens in": f"{report.tokens_in:,}",
        "tokens dropped": f"{report.tokens_dropped:,}",
        "fill": f"{report.fill:.2%}",
    }
    print_saved(destination, figures)


def _mapped(
    files: list[_files.File], columns: Sequence[str] | None, scratch: Path, progress: bool
) -> Dataset:
    """Returns the rows of all the files as a memory-mapped dataset.

    A batch that cannot be mapped from its own file is decoded into an unnamed temporary file in
    `scratch`, and mapped from there.
    """
    held: list[list[pa.RecordBatch | slice]] = []
    total = sum(file.whole_size for file in files)
    with (
        spool_in(scratch) as spool,
        tqdm(
            desc="Reading",
            total=total,
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None if progress else True,
            delay=1,
        ) as bar,
    ):
        for file in files:
            held.append([])
            for part in _files.parts(file, columns):
                for batch in _files.read_part(part, columns):
                    held[-1].append(batch if _files.is_mapped(part, batch) else spool.write(batch))
                bar.update(part.size)
        read = (
            [spool.read(entry) if isinstance(entry, slice) else entry for entry in own]
            for own in held
        )
        fragments = [
            Fragment(with_same_columns(batches), name=file.name)
            for file, batches in zip(files, read, strict=True)
            if batches
        ]
    if not fragments:
        raise DataError(f"{files[0].name} has no rows to pack")
    return Dataset._of(SourceView.of(Source(fragments)))


_ROWS_READ_AT_ONCE = 16_384


def _tokenized(texts: Stream, options: Namespace) -> Stream:
    common = {"max_length": options.max_length, "completion": options.completion}
    if options.chat:
        return texts.tokenize_chat(
            _load(options.tokenizer),
            options.column or MESSAGES,
            tools=False if options.no_tools else None,
            chat_template_kwargs=options.chat_template_kwargs,
            add_generation_prompt=options.add_generation_prompt,
            **common,
        )
    if options.no_tools or options.chat_template_kwargs or options.add_generation_prompt:
        raise ValueError("the options for chats need --chat")
    return texts.tokenize(_load(options.tokenizer), options.column or TEXT, **common)


def tokenize_files(options: Namespace) -> None:
    # The options and paths are checked first, so that a mistake is reported before the tokenizer is
    # loaded.
    saving = _save_options(options)
    files = _files.find(options.sources, split=options.split)
    destination = _save.prepare(options.destination, options.overwrite)

    columns = options.columns and list(dict.fromkeys(options.columns))
    texts = Stream(
        files,
        columns=columns,
        batch_size=_ROWS_READ_AT_ONCE,
        read_options={"keep_linebreaks": options.keep_linebreaks},
    )
    tokenized = _tokenized(texts, options)._savable()

    def at_least_one_row(start: _save.Position) -> Generator[_save.Piece, None, None]:
        with closing(tokenized.read(start)) as pieces:
            if (first := next(pieces, None)) is not None:
                yield first
                yield from pieces
            elif start == _save.Position():
                raise DataError(f"{files[0].name} has no rows to tokenize")

    saved = _save.save(replace(tokenized, read=at_least_one_row), destination, saving, "Tokenizing")
    print_saved(destination, {label: f"{count:,}" for label, count in saved._asdict().items()})


def _save_options(options: Namespace) -> _save.SaveOptions:
    given = {field.name: getattr(options, field.name) for field in fields(_save.SaveOptions)}
    given["max_shard_size"] = parse_size(options.max_shard_size, "--max-shard-size")
    return _save.SaveOptions(**given)


def _load(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ImportError("padwise tokenize needs transformers; install it with pip") from None
    return AutoTokenizer.from_pretrained(name)


def print_saved(destination: Path, figures: Mapping[str, str]) -> None:
    print(f"Saved to {escaped(str(destination))}")
    for label, value in figures.items():
        print(f"  {label:<15}{value:>18}")

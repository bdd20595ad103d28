"""`padwise pack` and `padwise tokenize`, which read files and save a folder."""

from argparse import Namespace
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, fields, replace
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from padwise import _files, _save
from padwise._cli.sources import chosen_columns, find_files, find_sources
from padwise._cli.tokenizing import tokenized
from padwise._data.dataset import Dataset
from padwise._data.fragment import Fragment
from padwise._data.ipc import spool_in
from padwise._data.packs import PackOptions
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._errors import DataError, escaped
from padwise._schema.classify import classify
from padwise._schema.notes import note_of
from padwise._schema.roles import main_column
from padwise._schema.unify import with_same_columns
from padwise._util.arguments import parse_size

#: This value of `--separator` stands for the end-of-text token.
EOS = "eos"


def pack_files(options: Namespace) -> None:
    # The options and paths are checked first, so that a mistake is reported before the source is
    # read.
    packing = {field.name: getattr(options, field.name) for field in fields(PackOptions)}
    if wants_eos := options.separator == EOS:
        packing["separator"] = None
    PackOptions(**packing)
    saving = _save_options(options)
    files = find_sources(options)
    destination = _save.prepare(options.destination, options.overwrite)

    data = _mapped(files, chosen_columns(options), destination.parent, options.progress)
    if wants_eos:
        packing["separator"] = _eos_id(data.schema)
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
    _print_saved(destination, figures)


def _eos_id(schema: pa.Schema) -> int:
    """Returns the end-of-text id that `tokenize` has noted for the main column."""
    name = main_column(classify(schema)).name
    note = note_of(schema, name)
    if len(note.eos_id) == 1:
        return min(note.eos_id)
    if note.eos_id:
        problem = f"has the ids {sorted(note.eos_id)} for it in different files"
    elif note.vocabulary:
        problem = "was made by a tokenizer that has none"
    else:
        problem = "was not made by padwise, and so does not say which that is"
    raise DataError(
        f"--separator {EOS} stands for the end-of-text token, but column {name!r} {problem}; give "
        "the id of a token instead"
    )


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


def tokenize_files(options: Namespace) -> None:
    # The options and paths are checked first, so that a mistake is reported before the tokenizer is
    # loaded.
    saving, files = _save_options(options), find_files(options)
    destination = _save.prepare(options.destination, options.overwrite)
    ids = tokenized(files, options, options.chat)._savable()

    def at_least_one_row(start: _save.RowAddress) -> Generator[_save.Portion, None, None]:
        with closing(ids.read(start)) as portions:
            if (first := next(portions, None)) is not None:
                yield first
                yield from portions
            elif start == _save.RowAddress():
                raise DataError(f"{files[0].name} has no rows to tokenize")

    saved = _save.save(replace(ids, read=at_least_one_row), destination, saving, "Tokenizing")
    _print_saved(destination, {label: f"{count:,}" for label, count in saved._asdict().items()})


def _save_options(options: Namespace) -> _save.SaveOptions:
    given = {field.name: getattr(options, field.name) for field in fields(_save.SaveOptions)}
    given["max_shard_size"] = parse_size(options.max_shard_size, "--max-shard-size")
    return _save.SaveOptions(**given)


def _print_saved(destination: Path, figures: Mapping[str, str]) -> None:
    print(f"Saved to {escaped(str(destination))}")
    for label, value in figures.items():
        print(f"  {label:<15}{value:>18}")

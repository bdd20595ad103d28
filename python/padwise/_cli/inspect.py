"""`padwise inspect`, which prints a summary of the data, and can draw it."""

import importlib.util
import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict

import pyarrow as pa

from padwise import _files
from padwise._cli.sources import chosen_columns, find_sources
from padwise._cli.summary import WAYS, Summary, Survey, summarize
from padwise._cli.tokenizing import holds_chats, refuse_flags, tokenized
from padwise._errors import DataError, escaped
from padwise._schema.names import INPUT_IDS

_BAR_WIDTH = 40
_PERCENTILE_NAMES = {"0": "min", "50": "median", "100": "max"}


def inspect_files(options: Namespace) -> None:
    if options.plot:
        _require_matplotlib()
    if not options.tokenizer:
        refuse_flags(options)
    files = find_sources(options)
    verified = _verify(files) if options.verify else None
    if verified is not None and not options.json:
        print(f"Checksums match for {verified:,} of {verified:,} file{'s' * (verified != 1)}")
    columns = chosen_columns(options)
    schema = next(filter(len, (_files.schema_of(file, columns) for file in files)), None)
    if schema is None:
        raise DataError(f"{files[0].name} has no columns and no rows")
    if options.tokenizer:
        survey = _survey_of_text(files, schema, options)
    else:
        survey = Survey(schema, options.column)
        for file in files:
            survey.read(file)
    summary = summarize(len(files), survey, options.batch_size, options.length)
    if options.plot:
        _plot(summary, options.plot)
    if options.json:
        checked = {} if verified is None else {"verified_files": verified}
        print(json.dumps(asdict(summary) | checked, indent=2))
    else:
        print("\n".join(_lines(summary)))


def _survey_of_text(files: list[_files.File], schema: pa.Schema, options: Namespace) -> Survey:
    """Tokenizes the rows, which have `schema`, and measures their ids without keeping them."""
    is_chat, survey = options.chat or holds_chats(schema, options.column), None
    with closing(tokenized(files, options, is_chat).batches()) as batches:
        for batch in batches:
            survey = survey or Survey(batch.schema, INPUT_IDS)
            survey.add(batch, "the tokenized rows", survey.rows)
    if survey is None:
        raise DataError(f"{files[0].name} has no rows to tokenize")
    return survey


def _verify(files: list[_files.File]) -> int:
    """Returns the number of files, and raises unless each matches a saved checksum."""
    files = [own for file in files for own in (file, file.sidecar) if own is not None]
    if unlisted := [file.name for file in files if file.checksum is None]:
        raise DataError(
            f"there are no checksums for {len(unlisted):,} of {len(files):,} files, such as "
            f"{unlisted[0]}; pass a folder that padwise saved, save it again to add them, or "
            "leave out --verify"
        )
    if damaged := [file.name for file in files if _files.checksum(file) != file.checksum]:
        raise DataError(
            f"{len(damaged):,} of {len(files):,} shards differ from their saved checksums: "
            f"{', '.join(damaged)}; copy or save them again"
        )
    return len(files)


def _lines(summary: Summary) -> Iterator[str]:
    """Yields the lines of the printed report."""
    yield f"{summary.rows:,} rows in {summary.files:,} file{'s' * (summary.files != 1)}"
    yield "\nColumns"
    yield from _columns(summary)
    yield f"\nLengths of {escaped(summary.column)}: {summary.tokens:,} tokens" + (
        f", {summary.empty_rows:,} empty rows" if summary.empty_rows else ""
    )
    if summary.stored_padding:
        yield f"  the rows are stored with {summary.stored_padding:.1%} padding, which is left out"
    if summary.target_share is not None:
        yield f"  {summary.target_share:.1%} of the tokens are targets"
    if not summary.rows:
        return
    yield "  " + "  ".join(
        f"{_PERCENTILE_NAMES.get(percent, f'p{percent}')} {value:,}"
        for percent, value in summary.percentiles.items()
    )
    yield ""
    tallest = max(bucket["rows"] for bucket in summary.histogram)
    width = len(f"{summary.histogram[-1]['to']:,}")
    for bucket in summary.histogram:
        bar = "#" * -(-bucket["rows"] * _BAR_WIDTH // tallest)
        span = f"{bucket['from']:>{width},} - {bucket['to']:>{width},}"
        yield f"  {span}  {bar:<{_BAR_WIDTH}} {bucket['rows']:,}"
    yield f"\n{_padding_title(summary)}"
    for way, label in WAYS.items():
        yield f"  {label:<16}{summary.padding[way]:>7.1%}"
    if summary.truncated_rows:
        yield f"  {summary.truncated_rows:,} longer rows count as truncated"


def _columns(summary: Summary) -> Iterator[str]:
    """Yields the table of columns, with a line for the name, role and type of each.

    A struct has a type but no role. Its members follow it, each with a role but no type.
    """
    table = []
    for name, kind in summary.columns.items():
        members = [
            path
            for path in summary.roles
            if path.startswith(f"{name}.") and path not in summary.columns
        ]
        for entry in (name, *members):
            role = summary.roles.get(entry, "") + " (guessed)" * (entry in summary.guessed)
            table.append((escaped(entry), role, escaped(kind) if entry == name else ""))
    names, roles = (max(len(row[at]) for row in table) for at in range(2))
    for name, role, kind in table:
        yield f"  {name:<{names}}  {role:<{roles}}  {kind}".rstrip()


def _padding_title(summary: Summary) -> str:
    return f"Padding at length {summary.length:,}, in batches of {summary.batch_size:,}"


def _require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib; install it, or leave --plot out")


def _plot(summary: Summary, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    lengths, padding = figure.subplots(1, 2, width_ratios=[3, 2])
    labels = [f"{bucket['from']:,}-{bucket['to']:,}" for bucket in summary.histogram]
    lengths.bar(range(len(labels)), [bucket["rows"] for bucket in summary.histogram], width=0.9)
    lengths.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
    lengths.set(xlabel="tokens", ylabel="rows")
    lengths.set_title(f"Lengths of {escaped(summary.column)}", parse_math=False)
    bars = padding.barh(list(WAYS.values()), [100 * summary.padding[way] for way in WAYS])
    padding.bar_label(bars, fmt="%.1f%%", padding=3)
    padding.invert_yaxis()
    padding.set(title=_padding_title(summary), xlabel="% of each batch", xlim=(0, 112))
    figure.savefig(path, dpi=150)

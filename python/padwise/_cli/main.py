"""Parses the command line, runs the command, and reports any failure in one line."""

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import padwise
from padwise._cli.inspect import inspect_files
from padwise._cli.prepare import EOS, pack_files, tokenize_files
from padwise._errors import escaped
from padwise._util.messages import naming_flags


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `padwise` command and returns its exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), naming_flags():
        warnings.showwarning = lambda message, *details, **more: _tell("warning", str(message))
        try:
            options.run(options)
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has closed the pipe, as `head` does. Stdout is pointed at the null device,
            # because Python would otherwise fail again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except KeyboardInterrupt:
            _tell("error", "interrupted")
            return 130
        except Exception as error:
            expected = isinstance(error, ValueError | OSError | ImportError)
            _tell("error", str(error) if expected else f"{type(error).__name__}: {error}")
            return 1
    return 0


def _tell(kind: str, message: str) -> None:
    print(f"padwise: {kind}: {escaped(message)}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    """An argument parser that refuses abbreviated flags and reports errors in one line."""

    def __init__(self, **options: Any) -> None:
        # With abbreviations, `pack --column x` would mean `--columns x`, and any new flag could
        # break a script by making an abbreviation ambiguous.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"padwise: error: {escaped(message)}; see {self.prog} --help\n")


def _json_object(text: str) -> dict[str, object]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError('needs a JSON object, such as {"key": "value"}')


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _separator(text: str) -> int | str:
    if text.lower() == EOS:
        return EOS
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a token id nor {EOS}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="padwise", description="Tokenize text, look at its lengths, or pack it.")
    parser.add_argument("--version", action="version", version=f"padwise {padwise.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary)
        add = parser.add_argument
        add("sources", nargs="+", metavar="SOURCE", help="file, folder, glob or URL")
        add("--split", metavar="NAME", help="the split, if there are several")
        add("--columns", nargs="+", metavar="NAME", help="the columns to read (default: all)")
        add(
            "--read-options",
            type=_json_object,
            metavar="JSON",
            help="how to read the files, with the keys format, delimiter, column_names, skip_rows, "
            "quoting, column_types, sample_by, keep_linebreaks and encoding",
        )
        return parser

    inspect = command("inspect", "show the lengths of the rows, and what padding them would cost")
    inspect.set_defaults(run=inspect_files)
    add = inspect.add_argument
    add("--column", metavar="NAME", help="the column to measure, or with --tokenizer to tokenize")
    add("--batch-size", type=_positive, default=32, metavar="N", help="rows a batch (default: 32)")
    add("--length", type=_positive, metavar="N", help="fixed width (default: the longest row)")
    add("--json", action="store_true", help="print one JSON object")
    add("--plot", metavar="FILE", help="also draw it, as PNG, SVG or PDF")
    add("--verify", action="store_true", help="first check a saved folder against its checksums")
    _add_tokenizing(inspect, is_required=False)
    _add_token_files(inspect)

    pack = command("pack", "pack the rows to one length, and save them")
    pack.set_defaults(run=pack_files)
    add = pack.add_argument
    add("--length", type=_positive, required=True, metavar="N", help="the most tokens in a pack")
    add("--strategy", choices=["best_fit", "concat"], default="best_fit", help="default: best_fit")
    add(
        "--overflow",
        choices=["error", "split", "truncate", "drop"],
        default="error",
        help="what best_fit does with a row longer than a pack (default: error)",
    )
    add(
        "--separator",
        type=_separator,
        metavar="ID",
        help=f"a token to append to each row, or {EOS}",
    )
    add(
        "--boundaries",
        action=argparse.BooleanOptionalAction,
        help="store the documents' lengths (default: with best_fit only)",
    )
    add("--drop-last", action="store_true", help="drop the remainder that concat leaves")
    add("--seed", type=int, default=0, metavar="N", help="decides which rows meet (default: 0)")
    _add_token_files(pack)
    _add_saving(pack)

    tokenize = command("tokenize", "turn the text of the rows into token ids, and save them")
    tokenize.set_defaults(run=tokenize_files)
    add = tokenize.add_argument
    add("--column", metavar="NAME", help="default: text, or with --chat messages")
    add(
        "--keep-linebreaks", action="store_true", help="keep the line break after each line of text"
    )
    _add_tokenizing(tokenize, is_required=True)
    _add_saving(tokenize)
    return parser


def _add_tokenizing(parser: argparse.ArgumentParser, is_required: bool) -> None:
    add = parser.add_argument_group("tokenizing").add_argument
    add("--tokenizer", required=is_required, metavar="NAME", help="a model on the Hub, or a folder")
    add("--max-length", type=_positive, metavar="N", help="truncate rows to this many tokens")
    add("--completion", metavar="NAME", help="a column that follows, and holds the targets")
    add("--target", metavar="NAME", help="a column of texts that become labels")
    add("--max-target-length", type=_positive, metavar="N", help="default: that of --max-length")
    add("--is-split-into-words", action="store_true", help="each row is a list of words")
    add("--word-labels", metavar="NAME", help="a column with an integer for each word")
    add("--chat", action="store_true", help="apply the chat template, and add assistant_masks")
    add("--no-tools", action="store_true", help="with --chat, ignore the column tools")
    add("--add-generation-prompt", action="store_true", help="with --chat, make prompts")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="with --chat, variables for the template",
    )


def _add_token_files(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("flat files of token ids").add_argument
    add("--dtype", metavar="TYPE", help="their type, such as uint16, if they have no header")
    add("--row-end", type=int, metavar="ID", help="a row ends with each of these")
    add("--row-length", type=_positive, metavar="N", help="a row ends after this many tokens")


def _add_saving(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("destination", metavar="DEST", help="the folder to write")
    add(
        "--format", choices=["arrow", "parquet", "megatron"], default="arrow", help="default: arrow"
    )
    add("--max-shard-size", default="500MB", metavar="SIZE", help="default: 500MB")
    add("--num-shards", type=_positive, metavar="N", help="this many shards, whatever their size")
    add("--overwrite", action="store_true", help="replace a dataset saved at DEST")
    add("--resume", action="store_true", help="go on from the shards of an unfinished run")
    add("--no-progress", dest="progress", action="store_false", help="show no progress bar")

"""The files and columns that a command's arguments name."""

from argparse import Namespace

from padwise import _files


def find_files(options: Namespace) -> list[_files.File]:
    """Returns the source files, each with the options that say how it is read."""
    given = dict(options.read_options or {})
    if getattr(options, "keep_linebreaks", False):
        given["keep_linebreaks"] = True
    try:
        read_options = _files.ReadOptions.checked(given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"--read-options: {error}") from None
    return _files.find(options.sources, split=options.split, options=read_options)


def find_sources(options: Namespace) -> list[_files.File]:
    """Returns the source files, as flat files of tokens if a flag such as `--dtype` is given."""
    layout = options.dtype, options.row_end, options.row_length
    if layout == (None, None, None):
        return find_files(options)
    if options.split is not None:
        raise ValueError("--split does not apply to flat files of tokens; name those of one split")
    if options.read_options or getattr(options, "tokenizer", None):
        raise ValueError("--read-options and --tokenizer do not apply to flat files of tokens")
    return _files.find_tokens(options.sources, _files.TokenLayout.checked(*layout))


def chosen_columns(options: Namespace) -> list[str] | None:
    return list(dict.fromkeys(options.columns)) if options.columns else None

"""The files that a command's arguments name."""

from argparse import Namespace

from padwise import _files


def find_sources(options: Namespace) -> list[_files.File]:
    """Returns the source files, as flat files of tokens if a flag such as `--dtype` is given."""
    layout = options.dtype, options.row_end, options.row_length
    if layout == (None, None, None):
        return _files.find(options.sources, split=options.split)
    if options.split is not None:
        raise ValueError("--split does not apply to flat files of tokens; name those of one split")
    return _files.find_tokens(options.sources, _files.TokenLayout.checked(*layout))

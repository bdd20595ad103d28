"""Text that is safe to put on a terminal."""

import re

# The library's messages name keyword arguments, where this reader needs the command's flags.
_KEYWORD = re.compile(
    r"(?:Dataset )?\b(columns|column|split|overflow|overwrite|format|strategy|boundaries|drop_last)"
    r"=(?:(True|False)|[\"']([\w-]+)[\"']|(\[\.\.\.\]))?"
)


def plain(text: str) -> str:
    """`text` on one line, with escapes for whatever could move the cursor or hide itself."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def with_flags(message: str) -> str:
    def flag(match: re.Match[str]) -> str:
        name, switch, value, ellipsis = match.groups()
        if not (switch or value or ellipsis) and message[match.end() : match.end() + 1].strip(
            " ,;."
        ):
            return match[0]  # part of a path, such as split=train/0.parquet
        prefix = "--no-" if switch == "False" else "--"
        return prefix + name.replace("_", "-") + (f" {value}" if value else "")

    return _KEYWORD.sub(flag, message)

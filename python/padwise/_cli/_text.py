"""Text that is safe to put on a terminal."""


def plain(text: str) -> str:
    """`text` on one line, with escapes for whatever could move the cursor or hide itself."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)

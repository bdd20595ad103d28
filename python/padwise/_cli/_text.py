"""Text that is safe to put on a terminal."""

from collections.abc import Mapping
from pathlib import Path


def plain(text: str) -> str:
    """`text` on one line, with escapes for whatever could move the cursor or hide itself."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def print_saved(destination: Path, figures: Mapping[str, str]) -> None:
    print(f"Saved to {plain(str(destination))}")
    for label, value in figures.items():
        print(f"  {label:<15}{value:>18}")

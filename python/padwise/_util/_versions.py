"""The versions of optional libraries, which people install without our extras."""

import importlib
import re

#: `make test-oldest` runs on these.
OLDEST = {"datasets": "3.2", "transformers": "4.57"}


def installed(library: str) -> str:
    return str(importlib.import_module(library).__version__)


def is_before(library: str, version: str) -> bool:
    return _release(installed(library)) < _release(version)


def require(library: str, feature: str) -> None:
    """A TypeError, as for anything else that an integration does not know."""
    if is_before(library, OLDEST[library]):
        raise TypeError(
            f"{feature} has not been matched with {library} {installed(library)}; "
            f"upgrade it to {OLDEST[library]} or later"
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]

"""The `padwise` command."""

from padwise._cli._main import main

__all__ = ["main"]

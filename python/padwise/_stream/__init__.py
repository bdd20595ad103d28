"""Data that is read as it is needed: source, then share, then transform, then stages."""

from padwise._stream._stream import Stream

__all__ = ["Stream"]

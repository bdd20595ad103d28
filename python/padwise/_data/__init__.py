"""Anything that a user passes becomes a source, and a view of it. `Dataset` wraps a view."""

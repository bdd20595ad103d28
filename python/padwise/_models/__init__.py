"""Checks `transformers` models without touching them. Only `door` can be imported without torch."""

"""Batches built ahead on a thread, for each rank, from a place that can be saved."""

from padwise._loader._loader import Loader

__all__ = ["Loader"]

"""Saving record batches as a folder of shards that appears whole or not at all."""

from padwise._save.folder import prepare_new, save, save_as_they_are
from padwise._save.staging import prepare

__all__ = ["prepare", "prepare_new", "save", "save_as_they_are"]

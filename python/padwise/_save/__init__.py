"""Saving record batches as a folder of shards that appears whole or not at all."""

from padwise._save.folder import SaveOptions, prepare_new, save, save_as_they_are
from padwise._save.rows import Portion, RowAddress, Savable, counted_from
from padwise._save.staging import prepare

__all__ = [
    "Portion",
    "RowAddress",
    "Savable",
    "SaveOptions",
    "counted_from",
    "prepare",
    "prepare_new",
    "save",
    "save_as_they_are",
]

"""Collating: turns options and a schema into a recipe, and a recipe and rows into a batch."""

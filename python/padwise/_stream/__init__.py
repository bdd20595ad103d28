"""Data that is read as it is needed: a tree with sources for leaves, and stages above them."""

"""Streams: data that is read only as it is needed.

A stream is a tree of nodes. Its leaves are sources, and the stages above them shuffle, tokenize,
pack or mix the rows.
"""

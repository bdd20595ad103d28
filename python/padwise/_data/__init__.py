"""`Dataset`, and the sources and views that it is built on.

Whatever a user passes becomes a source, which holds the rows as they are stored. A view puts those
rows, or packs of them, in an order. A `Dataset` wraps one view.
"""

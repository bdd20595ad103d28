"""Arrow types, one schema for chunks that differ, and the names, roles and notes of columns."""

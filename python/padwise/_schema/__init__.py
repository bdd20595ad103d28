"""Arrow types, and the roles of columns."""

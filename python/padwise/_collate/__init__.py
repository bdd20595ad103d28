"""Options and a schema become a recipe, and a recipe turns the rows of a view into a batch."""

"""Which rows meet in a batch, on which rank, built ahead, from a place that can be saved."""

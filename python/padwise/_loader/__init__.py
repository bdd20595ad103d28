"""Loading batches: which rows go together, on which rank, and how a pass is saved and resumed."""

"""The `padwise` command."""

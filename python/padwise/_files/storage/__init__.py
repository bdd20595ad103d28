"""Where the bytes of a file are: on a disk or behind a URL, compressed or not."""

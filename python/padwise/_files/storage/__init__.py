"""Access to the bytes of a file, whether it is local or remote, and compressed or not."""

"""Reads the remedies out of an error's message, so that a test can follow them."""

import ast
import re


def read_options_in(error):
    """Returns each dict that the message offers as `read_options`, in order."""
    found = re.findall(r"read_options=(\{(?:[^{}]|\{[^{}]*\})*\})", str(error))
    return list(map(ast.literal_eval, found))

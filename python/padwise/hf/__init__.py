"""Speeds up the collators, models and trainers of `transformers` and TRL."""

from padwise.hf._collators import convert
from padwise.hf._compare import compare
from padwise.hf._compare.comparison import Comparison
from padwise.hf._skipping import skip_padding
from padwise.hf._trainers import speed_up

__all__ = ["Comparison", "compare", "convert", "skip_padding", "speed_up"]

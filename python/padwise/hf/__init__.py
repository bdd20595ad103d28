"""Speeds up the collators, models and trainers of `transformers` and TRL."""

from padwise.hf._collators import convert
from padwise.hf._skipping import skip_padding
from padwise.hf._trainers import speed_up

__all__ = ["convert", "skip_padding", "speed_up"]

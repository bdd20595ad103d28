"""Moves the collators and trainers of `transformers` and TRL to the Arrow path."""

from padwise.hf._convert import convert
from padwise.hf._trainer import speed_up

__all__ = ["convert", "speed_up"]

"""Helpers that know nothing of Arrow or of tokens."""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

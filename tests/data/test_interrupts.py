"""Native loops over a whole dataset run Python's signal handlers, and stop if one raises."""

import signal

import numpy as np
import pytest

from padwise import _native

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")

ROWS = 9_000_000
CALLS = {
    "shuffle": lambda ones: (_native.permutation, ROWS, 0),
    "mix": lambda ones: (_native.shuffled_passes, 2, (0, 0), 0, ROWS // 2, 0),
    "group": lambda ones: (_native.shuffled_by_size, ones, ROWS, 0),
    "concat": lambda ones: (_native.concat, ones, 64, False, 0),
    "best_fit": lambda ones: (_native.best_fit, ones, 64, "error", 0),
    "turns": lambda ones: (_native.interleave, [ones.astype(np.uint32)], [1.0], [0], 2**63),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_a_long_call_is_interrupted(name):
    function, *arguments = CALLS[name](np.ones(ROWS, np.int64))
    results = []
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_PROF, 0.001)
            # No Python code runs between the call and the storing of its result.
            results.extend(map(function, *zip(arguments)))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert not results

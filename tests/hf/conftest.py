import pytest
import torch

from padwise.hf._skipping import _layout
from padwise.hf._skipping._planner import Planner


@pytest.fixture(autouse=True)
def small_batches_pay(monkeypatch):
    """On a GPU, `skip_padding` would leave the tiny batches of these tests alone."""
    if torch.cuda.is_available():
        cost = _layout.Cost.on(torch.device("cpu"), 16)
        monkeypatch.setattr(_layout.Cost, "on", lambda *_: cost)


@pytest.fixture
def prefer(monkeypatch):
    """Makes `skip_padding` take "flat" or "groups", and fails the test if the model forbids flat.

    With `allowed=False`, the model must forbid the flat layout, and so gets groups.
    """
    plan_flat = Planner._flat

    def choose(name, *, allowed=True):
        def flat(*args):
            if name == "groups":
                return "the test prefers groups"
            plan = plan_flat(*args)
            if isinstance(plan, str) == allowed:
                pytest.fail(plan if allowed else "the model allows the flat layout")
            return plan

        monkeypatch.setattr(Planner, "_flat", flat)

    return choose

import pytest
import torch

from padwise.hf._skipping import _backbone, _layout


@pytest.fixture(autouse=True)
def small_batches_pay(monkeypatch):
    """On a GPU, `skip_padding` would leave the tiny batches of these tests alone."""
    if torch.cuda.is_available():
        cost = _layout.Cost.on(torch.device("cpu"), 16)
        monkeypatch.setattr(_layout.Cost, "on", lambda *_: cost)


@pytest.fixture
def prefer(monkeypatch):
    """Makes `skip_padding` take "fold" or "groups" wherever the model allows that layout."""
    allowed = _backbone._layouts

    def choose(name):
        def layouts(*args):
            found = allowed(*args)
            return [it for it in found if it.method.folds == (name == "fold")] or found

        monkeypatch.setattr(_backbone, "_layouts", layouts)

    return choose

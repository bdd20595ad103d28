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
    """Makes `skip_padding` take "fold" or "groups", and fails the test if the model forbids it.

    With `allowed=False`, the model must forbid that layout, and so gets the other. This also holds
    for the batch that `skip_padding` makes up to check a model, if it is called afterwards.
    """
    find = _backbone._layouts

    def choose(name, *, allowed=True):
        folds = {"fold": True, "groups": False}[name]

        def layouts(*args):
            found = find(*args)
            wanted = [layout for layout in found if layout.method.folds == folds]
            if bool(wanted) != allowed:
                pytest.fail(f"the model {'allows' if wanted else 'forbids'} the layout {name!r}")
            return wanted if allowed else found

        monkeypatch.setattr(_backbone, "_layouts", layouts)

    return choose

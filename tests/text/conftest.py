import warnings

import pytest
from text_support import NAMES, shared

from padwise._text import engine


@pytest.fixture(autouse=True)
def no_silent_fallback():
    """Else a test of the engine could pass by the tokenizer's work."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "padwise's engine")
        yield


@pytest.fixture(scope="module", params=NAMES)
def tokenizer(request):
    return shared(request.param)


@pytest.fixture
def no_engines(monkeypatch):
    monkeypatch.setattr(engine, "_engines", {})

import pytest

from padwise._files.storage import retry
from web_server import serving


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    with serving(tmp_path) as server:
        yield server

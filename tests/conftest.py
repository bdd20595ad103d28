import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from corpus import docstrings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("PADWISE_NUM_THREADS", "2")
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"server", "s3"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def packs_meet_no_model(request, monkeypatch):
    """On the oldest versions, each packed batch is rightly refused. tests/hf has that test."""
    if request.path.parent.name != "hf":
        monkeypatch.setattr("padwise._collate.trainers.check_versions", lambda recipe: None)


@pytest.fixture
def run_on_small_disk(tmp_path):
    """Runs Python code whose argument is a folder with room for 1 MiB."""
    # In a mount namespace of its own, so that the small file system goes with the process.
    script = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("cannot mount a small file system here")
    return lambda code: subprocess.run(
        [*mounted, sys.executable, "-c", code, tmp_path], capture_output=True, text=True
    )


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("PADWISE_TEST_DATA"):
        pytest.skip("PADWISE_TEST_DATA does not name the folder of public test data")
    return Path(os.environ["PADWISE_TEST_DATA"])


@pytest.fixture(scope="session")
def texts():
    return list(docstrings())


def load_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="session")
def bert():
    """Shared by all tests: copy it before changing it."""
    return load_tokenizer("google-bert/bert-base-uncased")


@pytest.fixture(scope="session")
def gpt2():
    """Shared by all tests: copy it before changing it. It has no pad token."""
    return load_tokenizer("openai-community/gpt2")

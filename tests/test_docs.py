"""Runs the Python blocks of each page, top to bottom, and the demo."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run:[^\n]*-->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def code_of(page):
    return "\n".join(code for skipped, code in BLOCK.findall(page.read_text()) if not skipped)


def run(script, folder):
    command = [sys.executable, script]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    result = run("page.py", tmp_path)
    assert result.returncode == 0, result.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)", BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_demo(tmp_path):
    result = run(ROOT / "examples" / "demo.py", tmp_path)
    assert result.returncode == 0, result.stderr
    for line in ("batches are equal", "steps agree", "in all"):
        assert line in result.stdout
    assert "deprecated" not in result.stderr

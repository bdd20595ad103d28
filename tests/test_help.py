"""What `help()` shows of each public name: its arguments, and an example that runs."""

import doctest
import inspect
import pkgutil
import re

import pytest

import padwise
from padwise._collate.options import Keywords

pytestmark = pytest.mark.slow

METHODS = ["from_tokens", "tokenize", "tokenize_chat", "pack", "save"]
METHODS += ["class_encode_column", "map_batches"]
NAMES = [
    "padwise",
    *(f"padwise.{name}" for name in padwise.__all__),
    *(f"padwise.Dataset.{name}" for name in METHODS),
    *(f"padwise.hf.{name}" for name in padwise.hf.__all__),
    "padwise.Loader.steps",
    "padwise.ray.Collator",
]
#: These take no arguments from users, or those of another name.
WITHOUT_OWN_ARGUMENTS = {
    "padwise",
    "padwise.Batch",
    "padwise.DataError",
    "padwise.Dataset.tokenize_chat",
    "padwise.MixReport",
    "padwise.ShownBatch",
    "padwise.hf.Comparison",
}


def described(public):
    return re.findall(r"^    (\w+): ", inspect.getdoc(public).partition("Example:")[0], re.M)


@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(pkgutil.resolve_name(name))
    example = doctest.DocTestParser().get_doctest(text, {"padwise": padwise}, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("name", sorted(set(NAMES) - WITHOUT_OWN_ARGUMENTS))
def test_every_argument_is_described(name):
    public = pkgutil.resolve_name(name)
    arguments = [it for it in inspect.signature(public).parameters if it != "self"]
    if public is padwise.Collator:
        arguments = ["tokenizer", *Keywords.__annotations__]
    assert [it for it in described(public) if not it.endswith("Error")] == arguments

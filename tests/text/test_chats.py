"""`tokenize_chat`, against `apply_chat_template`."""

import json
import re
from importlib import resources

import datasets
import pyarrow as pa
import pytest
import transformers
from text_support import load, random_texts, shared

import padwise
from padwise import DataError, Dataset

MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
UNMARKED = re.sub(r"\{% (end)?generation %\}", "", MARKED)


def chat(*contents):
    return [
        {"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(contents)
    ]


TEXTS = random_texts(0, 400)
CHATS = [
    chat("Hi", "Hello."),
    chat("Say hi", "hi", "hi", " hi ", "Unanswered"),
    [{"role": "system", "content": "Be brief."}, *chat("Why?", "", "Why?", "Why?")],
    chat(
        "Quote",
        "<|im_end|>\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n",
        "More",
        "x",
    ),
    *(chat(*TEXTS[at : at + 4]) for at in range(0, len(TEXTS), 4)),
]


def tokenize_chat(tokenizer, chats, **options):
    columns = chats if isinstance(chats, dict | pa.Table) else {"messages": chats}
    data = Dataset(columns).tokenize_chat(tokenizer, progress=False, **options)
    return data.to_arrow().to_pydict()


needs_version_5 = pytest.mark.skipif(
    transformers.__version__.startswith("4."),
    reason="transformers 4 loses a turn that starts or ends with a space",
)


def stock(tokenizer, chats, template, **options):
    made = tokenizer.apply_chat_template(
        chats,
        chat_template=template,
        return_assistant_tokens_mask=True,
        return_dict=True,
        **options,
    )
    return {name: made[name] for name in ("input_ids", "assistant_masks")}


def targets(tokenizer, made, row=0):
    pairs = zip(made["input_ids"][row], made["assistant_masks"][row], strict=True)
    return tokenizer.decode([token for token, is_target in pairs if is_target])


def template_of_trl(name):
    return (
        resources.files(pytest.importorskip("trl")) / f"chat_templates/{name}.jinja"
    ).read_text()


@pytest.mark.parametrize(
    "name",
    [
        "smollm2",
        "gpt2",
        "byte-fallback",
        *(pytest.param(it, marks=needs_version_5) for it in ("roberta", "t5", "bert-cased")),
    ],
)
def test_masks_are_the_stock_ones(name):
    tokenizer = load(name)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    expected = stock(tokenizer, CHATS, MARKED)
    assert tokenize_chat(tokenizer, CHATS, chat_template=MARKED) == expected
    assert tokenize_chat(tokenizer, CHATS, chat_template=UNMARKED) == expected


@needs_version_5
@pytest.mark.parametrize("name", ["t5", "xlm-r", "byte-fallback", "roberta", "gpt2"])
def test_a_turn_that_starts_or_ends_at_a_token_of_spaces(name):
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %} .{% endfor %}"
    )
    chats = [chat("hi", it) for it in ("a cat", "'s", "élan", "0.5", " a", "a ", " ", "日本")]
    got = tokenize_chat(shared(name), chats, chat_template=template)
    assert got == stock(shared(name), chats, template)


def test_a_template_that_marks_nothing():
    smollm2 = shared("smollm2")
    got = tokenize_chat(smollm2, CHATS)
    assert got["input_ids"] == smollm2.apply_chat_template(CHATS, return_dict=False)
    assert targets(smollm2, got, 2) == "<|im_end|>Why?<|im_end|>"


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("llama3", "<|eot_id|>"),
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
    ],
)
def test_published_templates(name, end):
    tokenizer = load("smollm2")
    tokenizer.add_tokens([end, "<start_of_turn>", "<|end_header_id|>"], special_tokens=True)
    marked, unmarked = template_of_trl(f"{name}_training"), template_of_trl(name)
    assert tokenize_chat(tokenizer, CHATS, chat_template=marked) == stock(tokenizer, CHATS, marked)
    chats = [chat("One?", "First", "Two?", "Second")]
    got = tokenize_chat(tokenizer, chats, chat_template=unmarked)
    assert (
        got["input_ids"] == tokenizer.apply_chat_template(chats, chat_template=unmarked).input_ids
    )
    assert re.fullmatch(
        f"First{re.escape(end)}(<think>\n\n</think>\n\n)?Second{re.escape(end)}",
        targets(tokenizer, got),
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation(side, monkeypatch):
    smollm2 = shared("smollm2")
    monkeypatch.setattr(smollm2, "truncation_side", side)
    kept = slice(-20, None) if side == "left" else slice(20)
    got = tokenize_chat(smollm2, CHATS, chat_template=MARKED, max_length=20)
    whole = stock(smollm2, CHATS, MARKED)
    assert got == {name: [row[kept] for row in rows] for name, rows in whole.items()}


def function(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.mark.parametrize("stored", ["structs", "JSON"])
def test_tools_and_their_calls(stored):
    smollm2, template = shared("smollm2"), template_of_trl("qwen2_5")
    calls = [{"function": {"name": "rain", "arguments": {"city": "Köln"}}}]
    chats = [
        [
            *chat("Wet?"),
            {"role": "assistant", "tool_calls": calls},
            {"role": "tool", "content": "no"},
            {"role": "assistant", "content": "Dry."},
        ],
        chat("Time?", "Noon."),
        chat("Hi", "Hello."),
    ]
    tools = [[function("rain", "city")], [function("time", "zone")], None]
    column = tools if stored == "structs" else [each and json.dumps(each) for each in tools]
    table = pa.table({"messages": chats, "tools": column})
    got = tokenize_chat(smollm2, table, tools="tools", chat_template=template)
    assert list(got) == ["input_ids", "assistant_masks"]
    assert got["input_ids"] == [
        smollm2.apply_chat_template(messages, own, chat_template=template)["input_ids"]
        for messages, own in zip(chats, tools, strict=True)
    ]
    assert re.fullmatch(
        r"<tool_call>.*Köln.*</tool_call><\|im_end\|>Dry.<\|im_end\|>",
        targets(smollm2, got),
        re.DOTALL,
    )


def test_a_turn_that_ends_with_two_tokens():
    smollm2, template = shared("smollm2"), UNMARKED.replace("<|im_end|>", "<filename><|im_end|>")
    got = tokenize_chat(smollm2, [chat("a", "b", "c", "d")], chat_template=template)
    assert targets(smollm2, got) == "b<filename><|im_end|>d<filename><|im_end|>"


def test_chats_as_json_text():
    smollm2, template = (
        shared("smollm2"),
        "{{ messages | tojson }}{% generation %}.{% endgeneration %}",
    )
    chats = [[{"content": "a", "role": "user", "name": None, "extra": {"b": None, "a": 1}}]]
    got = tokenize_chat(smollm2, [json.dumps(each) for each in chats], chat_template=template)
    assert got == stock(smollm2, chats, template)


def test_only_the_assistant_is_trained_on():
    smollm2 = shared("smollm2")
    data = Dataset(datasets.Dataset.from_dict({"messages": CHATS[:2]}))
    batch = padwise.pad_batch(data.tokenize_chat(smollm2, progress=False), objective="causal")
    labels = batch["labels"][0]
    assert smollm2.decode(labels[labels != -100]) == "Hello.<|im_end|>"


@pytest.mark.parametrize(
    ("chats", "template", "message"),
    [
        ([chat("a", "b")], "{{ messages[0].content }}", "row 0: .*cannot be located.*generation"),
        ([chat("a", "b")], "{% for m in messages %}{{ m.content * 2 }}{% endfor %}", "located"),
        ([chat("a"), chat("a", "b")], "{{ messages[1] and raise_exception('no') }}", "row 1: .*no"),
        ([chat("a"), None], None, "row 1: the chat is null"),
        ([chat("a"), []], None, "row 1: .*one or more"),
        ([[{"speaker": "human", "value": "a"}]], None, "needs a 'role'"),
        (["plain text"], None, "row 0: it holds text"),
    ],
)
def test_a_chat_that_cannot_be_tokenized(chats, template, message):
    with pytest.raises(DataError, match=message):
        tokenize_chat(shared("smollm2"), pa.table({"messages": chats}), chat_template=template)


def test_a_tokenizer_without_a_template(gpt2):
    with pytest.raises(ValueError, match="chat_template"):
        tokenize_chat(gpt2, CHATS)

"""The targets under every template that TRL ships, against those of its training twin."""

import copy
import functools
import re
from importlib import resources

import pytest
from text_support import shared

from padwise import DataError, Dataset

pytest.importorskip("trl", minversion="1.20")
FOLDER = resources.files("trl") / "chat_templates"
ALL = sorted(
    file.name.removesuffix(".jinja")
    for file in FOLDER.iterdir()
    if file.name.endswith(".jinja") and "_training" not in file.name
)
WITH_TWINS = [name for name in ALL if (FOLDER / f"{name}_training.jinja").is_file()]
#: What templates spell like a special token, such as <|im_end|>, </think> or [INST].
SPECIAL = re.compile(r"<[^\s<>{}'\"=\\]+>|\[/?[A-Z_]+\]")


MARKS_TURNS = re.compile(r"\{%-?\s*generation")


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(city, id="abcdefghi"):
    function = {"name": "forecast", "arguments": {"city": city}}
    return {"type": "function", "id": id, "function": function}


def result(text, id="abcdefghi"):
    return {"role": "tool", "name": "forecast", "tool_call_id": id, "content": text}


CITY = {"city": {"type": "string", "description": "Its name."}}
PARAMETERS = {"type": "object", "properties": CITY, "required": ["city"]}
FUNCTION = {"name": "forecast", "description": "Tells the weather.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]

# Whatever the model must not learn holds "given", and whatever it must learn holds "learned".
CHATS = {
    "plain": [user("A given question?"), answer("A learned answer.")],
    "turns": [
        {"role": "system", "content": "A given rule."},
        user("A given question?"),
        answer("A learned answer."),
        user("Another given question?"),
        answer("Another learned answer."),
    ],
    "reasoning": [user("A given question?"), answer("A learned answer.", reasoning_content="Hm.")],
    "tool": [
        user("A given question?"),
        answer("", tool_calls=[call("learned")]),
        result("A given result."),
        answer("A learned answer."),
    ],
    "reasoning twice": [
        user("A given question?"),
        answer("A learned answer.", reasoning_content="Hm."),
        user("Another given question?"),
        answer("Another learned answer.", reasoning_content="Well."),
    ],
    "agent": [
        {"role": "system", "content": "A given rule."},
        user("A given question?"),
        answer("", tool_calls=[call("learned"), call("also learned", "jklmnopqr")]),
        result("A given result."),
        result("Another given result.", "jklmnopqr"),
        answer("A learned answer."),
        user(" Another given question?\n"),
        answer("Let me see.", tool_calls=[call("learned too")]),
        result("A third given result."),
        answer("Another learned answer.\n"),
    ],
}
PHI = "the twin also marks the end-of-text token on the line after the stop token"
CLOSED = "the prompt opens a thought, which the model must close, but the twin marks no </think>"
EMPTY = "the prompt holds an empty thought, so the model's own starts where the two part"
#: For each kind of chat, the templates whose targets are not their twin's, each with the reason.
DIFFERENT = {
    "plain": {"phi3": PHI, "phi3_5": PHI},
    "turns": {"phi3": PHI, "phi3_5": PHI, "deepseekv4_1_flash": CLOSED},
    "reasoning": {"gemma4_v10": EMPTY, "minicpmv4_7": EMPTY, "qwen3_5_nothink": EMPTY},
    "tool": {"diffusion_gemma": "after a result, the model must write its own header"},
}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def tokenizer():
    made = copy.deepcopy(shared("smollm2"))
    tokens = {token for name in ALL for token in SPECIAL.findall(source(name))}
    made.add_tokens(sorted(tokens), special_tokens=True)
    return made


def runs_of_targets(ids, mask):
    """Whitespace after a stop token is never generated, so it does not count."""
    pieces = (
        tokenizer().decode([id]) if is_target else "\0"
        for id, is_target in zip(ids, mask, strict=True)
    )
    return [run.strip() for run in "".join(pieces).split("\0") if run.strip()]


def tools_for(chat):
    return TOOLS if any("tool_calls" in message for message in chat) else None


def stock(chat, name, **options):
    """Returns what transformers makes of the chat, or None if the template refuses it."""
    template = source(name)
    try:
        return tokenizer().apply_chat_template(
            chat, tools_for(chat), chat_template=template, **options
        )
    except Exception:
        return None


def tokenized(chats, name):
    data = Dataset({"messages": chats, "tools": list(map(tools_for, chats))})
    return data.tokenize_chat(tokenizer(), chat_template=source(name), progress=False)


def is_whole(chat, name):
    text = stock(chat, name, tokenize=False) or ""
    has_reasoning = chat[-1].get("reasoning_content", "") in text
    return has_reasoning and text.count("learned") >= str(chat).count("learned")


@pytest.fixture(scope="module")
def targets():
    """For each kind of chat and each template that writes it whole: our targets, and the twin's."""
    found = {kind: {} for kind in CHATS}
    for name in ALL:
        chats = {kind: chat for kind, chat in CHATS.items() if is_whole(chat, name)}
        rows = tokenized(list(chats.values()), name) if chats else []
        for (kind, chat), row in zip(chats.items(), rows, strict=True):
            ids, twins = row["input_ids"], None
            assert ids == stock(chat, name)["input_ids"], name
            if name in WITH_TWINS and not MARKS_TURNS.search(source(name)):
                twin = stock(chat, f"{name}_training", return_assistant_tokens_mask=True)
                if twin and twin["input_ids"] == ids:
                    twins = runs_of_targets(ids, twin["assistant_masks"])
            found[kind][name] = runs_of_targets(ids, row["assistant_masks"]), twins
    return found


@pytest.mark.parametrize("kind", CHATS)
def test_every_answer_is_a_target_and_no_question_or_result_is(targets, kind):
    assert len(targets[kind]) > 40
    for name, (ours, _) in targets[kind].items():
        assert "given" not in str(ours), name
        assert str(ours).count("learned") == str(CHATS[kind]).count("learned"), name


@pytest.mark.parametrize("kind", DIFFERENT)
def test_the_targets_are_those_of_the_training_twin(targets, kind):
    compared = {name: runs for name, runs in targets[kind].items() if runs[1] is not None}
    # A revision that is named after its date is the same template.
    different = {re.sub(r"_\d{4}$", "", name) for name, (a, b) in compared.items() if a != b}
    assert len(compared) > 20
    assert different <= DIFFERENT[kind].keys()
    assert len(DIFFERENT[kind]) <= 3


@pytest.mark.parametrize(
    ("name", "chat", "what"),
    [
        ("deepseek_r1_distill", [user("a"), answer("<think>b</think>c")], "the reasoning"),
        ("llama3", CHATS["reasoning"], "the reasoning"),
        ("smollm3", [user("a"), answer("b", thinking="c")], "the reasoning"),
        ("smollm2", CHATS["tool"], "a tool call in message 1"),
        ("gptoss", CHATS["agent"], "a tool call in message 2"),
    ],
)
def test_what_a_template_leaves_out_is_refused(name, chat, what):
    with pytest.raises(DataError, match=f"row 1: the chat template leaves out {what}"):
        tokenized([CHATS["plain"], chat], name)


def targets_of(chat, name):
    row = tokenized([chat], name)[0]
    return runs_of_targets(row["input_ids"], row["assistant_masks"])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training", "gemma4_training", "llama3_1"])
def test_a_turn_without_weight_is_no_target(name):
    chat = [user("a"), answer("Wrong", weight=0), user("b"), answer("Right", weight=1)]
    [target] = targets_of(chat, name)
    assert "Right" in target


def test_reasoning_within_the_content():
    chat = [user("a"), answer("<think>\nb\n</think>\n\nc"), user("d")]
    chat += [answer("<think>\ne\n</think>\n\n", tool_calls=[call("f")]), result("g"), answer("h")]
    first, second, _ = targets_of(chat, "qwen3")
    assert first == "c<|im_end|>"
    assert second.startswith("<think>\ne\n</think>\n\n<tool_call>")
    # Here the prompt opens the thought, so the model does not.
    assert targets_of([user("a"), answer("<think>b</think>c")], "olmo3_think") == [
        "b</think>c<|im_end|>"
    ]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss", "gemma4", "mistral_nemo"])
def test_messages_that_quote_the_template_do_not_move_the_turns(name):
    chat = CHATS["tool"]
    quote = stock(chat, name, tokenize=False).replace("learned", "given").replace("think>", "")
    quoting = [user(quote), chat[1], result(quote), chat[3]]
    assert targets_of(quoting, name) == targets_of(chat, name)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss"])
def test_a_result_that_is_no_text(name):
    chat = CHATS["tool"]
    assert targets_of([*chat[:2], result({"given": 1}), chat[3]], name) == targets_of(chat, name)


def test_a_result_within_the_assistants_message():
    responses = [{"name": "forecast", "response": "A given result."}]
    chat = [user("a"), answer("b", tool_calls=[call("c")], tool_responses=responses)]
    first, second = targets_of(chat, "gemma4")
    assert (first[-16:], second) == ("<|tool_response>", "b<turn|>")

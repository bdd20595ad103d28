"""Chats are read as they were written, with the columns and options that go with them."""

import json
import pickle
import sys
from datetime import datetime
from functools import partial

import pyarrow as pa
import pytest
from test_chats import chat, template_of_trl
from text_support import shared

from padwise import Collator, DataError, Dataset, Loader, Stream, pad_batch
from padwise._cli.main import main
from padwise._text.chat import options as chat_options

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def smollm2():
    return shared("smollm2")


def stock_ids(tokenizer, *args, **options):
    return tokenizer.apply_chat_template(*args, return_dict=True, **options)["input_ids"]


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [*chat("Hi"), {"role": "assistant", "content": "", "tool_calls": [call]}]


def tool(*parameters):
    properties = {name: {"type": "string"} for name in parameters}
    return {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def ids_of(data):
    return [list(row["input_ids"]) for row in data]


def decoded_targets(tokenizer, data):
    labels = pad_batch(data, objective="causal")["labels"]
    return [tokenizer.decode(row[row != -100]) for row in labels]


PARTS = [{"type": "text", "text": "Hi"}]
INEXACT = {
    "order": [{"messages": calling({"a": 1, "b": 2})}, {"messages": calling({"b": 2, "a": 1})}],
    "numbers": [{"messages": calling({"x": 1})}, {"messages": calling({"x": 2.5})}],
    "types": [{"messages": calling({"x": 1})}, {"messages": calling({"x": "a"})}],
    "nulls": [{"messages": calling({"x": None})}, {"messages": calling({"x": 1})}],
    "huge": [{"messages": calling({"x": 1})}, {"messages": calling({"x": 2**70})}],
    "parts": [{"messages": chat("Hi", "Yes")}, {"messages": chat(PARTS, "Yes")}],
    "tools": [{"messages": chat("a", "b"), "tools": [tool(f"p{n}")]} for n in range(600)],
}
#: This shows all that a template may see.
VERBATIM = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content | tojson }}"
    "{{ m.get('tool_calls') | tojson }}{% endfor %}{% generation %}.{% endgeneration %}"
)


def in_far_blocks(rows, folder):
    """The rows are in different blocks of one file, so no block shows that they differ."""
    filled = [row | {"filler": "x" * (3 * 2**20 // len(rows))} for row in rows]
    return write_lines(folder / "chats.jsonl", filled)


def in_two_files(rows, folder):
    half = len(rows) // 2
    return [
        write_lines(folder / "a.jsonl", rows[:half]),
        write_lines(folder / "b.jsonl", rows[half:]),
    ]


def in_an_array(rows, folder):
    (folder / "chats.json").write_text(json.dumps(rows))
    return folder / "chats.json"


def saved(rows, folder):
    Stream(in_far_blocks(rows, folder)).save(folder / "saved", progress=False)
    return folder / "saved"


STORED = {
    "lines": lambda rows, folder: write_lines(folder / "chats.jsonl", rows),
    "columns": lambda rows, folder: {name: [row[name] for row in rows] for name in rows[0]},
    "blocks": in_far_blocks,
    "files": in_two_files,
    "array": in_an_array,
    "saved": saved,
}


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("kind", INEXACT)
def test_the_ids_are_those_of_the_rows_as_written(smollm2, tmp_path, kind, stored):
    rows, source = INEXACT[kind], STORED[stored](INEXACT[kind], tmp_path)
    expected = [
        stock_ids(smollm2, row["messages"], row.get("tools"), chat_template=VERBATIM)
        for row in rows
    ]
    for data in (Dataset(source), Stream(source)):
        got = ids_of(data.tokenize_chat(smollm2, chat_template=VERBATIM))
        assert got == expected


def test_threads_do_not_mix_up_the_marked_turns(smollm2, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    template = (
        "{{ messages[0].content }}:{% generation %} {{ messages[1].content }}{% endgeneration %}"
    )
    answers = [f"n{number}" for number in range(3000)]
    chats = [chat("a " * (number % 9), answer) for number, answer in enumerate(answers)]
    stream = Stream(Dataset({"messages": chats}), batch_size=50)
    made = stream.tokenize_chat(smollm2, chat_template=template, num_threads=4)
    rows = Dataset(pa.Table.from_batches(made.batches()))
    assert [text.strip() for text in decoded_targets(smollm2, rows)] == answers


@pytest.mark.parametrize("stored", ["lines", "columns", "blocks"])
def test_structs_that_are_exact_stay(tmp_path, stored):
    rows = [{"messages": calling(arguments)} for arguments in ({"a": 1}, {"b": "x"}, {"a": 2})]
    data = Dataset(STORED[stored](rows, tmp_path))
    assert pa.types.is_struct(data.schema.field("messages").type.value_type)


def test_the_column_of_tools_is_used_unless_told_otherwise(smollm2):
    template, messages = template_of_trl("llama3_1"), chat("Hi", "Yes")

    def stock(tools):
        return stock_ids(smollm2, messages, tools, chat_template=template)

    def get_time(zone: str):
        """Tells the time.

        Args:
            zone: Where.
        """

    data = Dataset({"messages": [messages] * 3, "tools": [[tool("a")], [], None]})
    for tools, expected in [
        (None, [[tool("a")], None, None]),
        (False, [None] * 3),
        ([tool("b"), get_time], [[tool("b"), get_time]] * 3),
    ]:
        made = data.tokenize_chat(smollm2, chat_template=template, tools=tools)
        assert ids_of(made) == list(map(stock, expected))
    with pytest.raises(DataError, match="tools=False ignores the column"):
        Dataset({"messages": [messages], "tools": [["hammer"]]}).tokenize_chat(smollm2)


def test_share_gpt(smollm2):
    turns = [{"from": role, "value": role} for role in ("human", "gpt", "human", "model")]
    made = Dataset({"conversations": [turns]}).tokenize_chat(smollm2)
    assert ids_of(made) == [stock_ids(smollm2, chat("human", "gpt", "human", "model"))]
    assert decoded_targets(smollm2, made) == ["gpt<|im_end|>model<|im_end|>"]


def test_a_rows_variables_override_those_of_the_call(smollm2):
    template = "{{ effort }} {{ tone }}{% generation %}{{ messages[1].content }}{% endgeneration %}"
    own = [{"effort": "high"}, None, {"tone": "dry"}]
    data = Dataset({"messages": [chat("a", "!")] * 3, "chat_template_kwargs": own})
    made = data.tokenize_chat(
        smollm2, chat_template=template, chat_template_kwargs={"effort": "low"}
    )
    assert list(map(smollm2.decode, ids_of(made))) == ["high !", "low !", "low dry!"]
    assert made.column_names == ["input_ids", "assistant_masks"]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseek_r1_distill"])
def test_a_completion_has_the_mask_that_trl_gives_it(smollm2, name):
    options = {"chat_template": template_of_trl(name)}
    prompt, completion = chat("a", "b", "c"), chat("", "<i>d</i>")[1:]
    data = Dataset({"prompt": [prompt], "completion": [completion]})
    [row] = data.tokenize_chat(smollm2, "prompt", completion="completion", **options)
    alone = stock_ids(smollm2, prompt, add_generation_prompt=True, **options)
    ids = stock_ids(smollm2, prompt + completion, **options)
    shared = max(n for n in range(len(alone) + 1) if alone[:n] == ids[:n])
    assert row == {"input_ids": ids, "completion_mask": [0] * shared + [1] * (len(ids) - shared)}


def test_a_result_within_a_completion_is_no_target(smollm2):
    completion = [calling({})[1], {"role": "tool", "content": "Given"}, chat("", "Done")[1]]
    data = Dataset({"messages": [chat("a", "Earlier", "b")], "reply": [completion]})
    made = data.tokenize_chat(smollm2, completion="reply", chat_template=template_of_trl("qwen2_5"))
    [targets] = decoded_targets(smollm2, made)
    assert targets.startswith("<tool_call>")
    assert targets.endswith("</tool_call><|im_end|>Done<|im_end|>")


def test_prompts_have_no_mask(smollm2):
    data = Dataset({"messages": [chat("a")]})
    [row] = data.tokenize_chat(smollm2, add_generation_prompt=True, prefix="prompt_")
    expected = stock_ids(smollm2, chat("a"), add_generation_prompt=True)
    assert row == {"prompt_input_ids": expected}
    with pytest.raises(ValueError, match="either completion or add_generation_prompt"):
        data.tokenize_chat(smollm2, add_generation_prompt=True, completion="b")


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_rows_without_a_target_are_counted_once(smollm2, kind):
    chats = [chat("a", "b"), chat("long " * 99, "b"), chat("a", "b"), chat("long " * 99, "b")]
    chats[2].insert(0, {"role": "narrator", "content": "Once"})
    data = kind({"messages": chats})
    with pytest.warns(UserWarning, match="chats have") as caught:
        rows = [row for made in [data.tokenize_chat(smollm2, max_length=64)] * 2 for row in made]
    assert len(rows) == 8
    no_target, role = (str(warning.message) for warning in caught)
    assert no_target.startswith("2 of 4 chats have no target (the first is ")
    assert "row 1" in no_target
    assert role.startswith("1 of 4 chats have the unknown role 'narrator'")
    bot = [[{"role": "user", "content": "a"}, {"role": "bot", "content": "b"}]]
    with pytest.raises(DataError, match=r"none of 1 chats has a target, .*'bot'"):
        list(kind({"messages": bot}).tokenize_chat(smollm2))


DATED = "{{ strftime_now('%d %B %Y') }}{% generation %}{{ messages[1].content }}{% endgeneration %}"


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        clock = type("Clock", (datetime,), {"now": staticmethod(lambda: datetime(2030, 5, day))})
        monkeypatch.setattr(chat_options, "datetime", clock)

    return set_day


def test_the_date_can_be_pinned(smollm2):
    data = Dataset({"messages": [chat("a", "b")]})
    for name in ("llama3_2", "gptoss"):
        options = {"chat_template": template_of_trl(name)}
        stock = stock_ids(smollm2, chat("a", "b"), **options)
        assert ids_of(data.tokenize_chat(smollm2, **options)) == [stock]
        pinned = data.tokenize_chat(smollm2, chat_template_kwargs={"date_string": "X"}, **options)
        assert "ate: X\n" in smollm2.decode(pinned[0]["input_ids"])


def test_a_cache_and_a_resumed_stream_keep_their_date(smollm2, set_day, tmp_path):
    rows = {"messages": [chat("a", f" {n}") for n in range(40)]}

    def cached():
        return ids_of(Dataset(rows).tokenize_chat(smollm2, chat_template=DATED, cache_dir=tmp_path))

    def loader():
        stream = Stream(rows, batch_size=7).tokenize_chat(smollm2, chat_template=DATED)
        return Loader(
            stream.pack(16, strategy="concat").shuffle(0, buffer_size=4), Collator(), batch_size=2
        )

    def rest(batches):
        return [batch["input_ids"].tolist() for batch in batches]

    set_day(9)
    first, running = cached(), loader()
    batches = iter(running)
    next(batches)
    state, copy = json.loads(json.dumps(running.state_dict())), pickle.dumps(loader())
    set_day(10)
    resumed = loader()
    resumed.load_state_dict(state)
    assert cached() == first
    assert rest(resumed) == rest(batches) == rest(pickle.loads(copy))[1:] != rest(loader())[1:]


def test_an_older_state_finishes_without_the_column_of_tools(smollm2):
    rows = {"messages": [chat("a", "b")] * 4, "tools": [[tool("a")]] * 4}
    options = {"chat_template": template_of_trl("qwen2_5")}
    stream = Stream(rows).tokenize_chat(smollm2, **options)
    loader = Loader(stream, Collator(columns=["input_ids"]), batch_size=4)
    state = loader.state_dict()
    loader.load_state_dict(state | {"version": 2})
    for tools in (None, [tool("a")]):
        expected = stock_ids(smollm2, chat("a", "b"), tools, **options)
        assert [batch["input_ids"][0].tolist() for batch in loader] == [expected]


def test_the_command_line(smollm2, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"conversations": chat("a"), "tools": "none"}])
    flags = ["--chat", "--no-tools", "--add-generation-prompt", "--chat-template-kwargs", "{}"]
    main(
        ["tokenize", str(path), str(tmp_path / "out"), "--tokenizer", smollm2.name_or_path, *flags]
    )
    expected = stock_ids(smollm2, chat("a"), add_generation_prompt=True)
    assert list(Dataset(tmp_path / "out")) == [{"input_ids": expected, "tools": "none"}]

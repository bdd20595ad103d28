"""What `tokenize` knows travels with the ids, and no later step has to be told again."""

import copy
import pickle
import warnings

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from transformers import AutoTokenizer

from padwise import Collator, DataError, Dataset, Loader, Stream, infer, mix, pad_batch
from padwise._cli.main import main
from reference import lists

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = ["One two three four five", "Six"]


def tokenized(tokenizer, **options):
    return Dataset({"text": TEXTS}).tokenize(tokenizer, progress=False, **options)


def changed(tokenizer, **settings):
    tokenizer = copy.deepcopy(tokenizer)
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    return tokenizer


def saved(data, folder, **options):
    data.save(folder, progress=False, **options)
    return folder


@pytest.fixture(scope="module")
def left(gpt2):
    return changed(gpt2, padding_side="left")


WAYS = {
    "as it is": lambda data, folder: data,
    "views": lambda data, folder: data.shuffle(0).add_column("n", [0, 1]).remove_columns("n"),
    "renamed": lambda data, folder: data.rename_columns({"input_ids": "a"}).rename_columns(
        {"a": "input_ids"}
    ),
    "joined": lambda data, folder: Dataset([Dataset({"input_ids": [[5]]}), data]),
    "mixed": lambda data, folder: mix([data, data], [1, 1]),
    "arrow": lambda data, folder: Dataset(data.to_arrow()),
    "pickled": lambda data, folder: pickle.loads(pickle.dumps(data)),
    "saved": lambda data, folder: Dataset(saved(data, folder)),
    "parquet": lambda data, folder: Dataset(
        saved(data, folder, format="parquet"), columns=["input_ids"]
    ),
    "datasets": lambda data, folder: Dataset(datasets.load_from_disk(saved(data, folder))),
    "streamed": lambda data, folder: Stream(saved(data, folder)).shuffle(0),
    "streams mixed": lambda data, folder: mix([Stream(data), Stream(data)], [1, 1]),
    "stream saved": lambda data, folder: Dataset(saved(Stream(data), folder)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_collator_without_a_tokenizer_pads_as_it_would(way, left, tmp_path):
    data = WAYS[way](tokenized(left), tmp_path / "saved")
    (batch,), (expected,) = (
        Loader(data, collator, batch_size=8) for collator in (None, Collator(left))
    )
    assert lists(batch) == lists(expected)
    assert left.eos_token_id in batch["input_ids"][:, 0]


def test_a_tokenized_stream_and_its_packs(left):
    stream = Stream({"text": TEXTS}).tokenize(left)
    for _ in range(2):  # The second time, the core knows the schema.
        assert pad_batch(next(stream.batches()))["input_ids"][1, 0] == left.eos_token_id
    (packs,) = Loader(stream.pack(5), batch_size=2)
    assert (packs["input_ids"] == left.eos_token_id).sum() == 4


def test_options_and_a_tokenizer_come_before_the_notes(left, bert):
    data = tokenized(left)
    assert lists(pad_batch(data, pad_value=7, padding_side="right"))["input_ids"][1][1:] == [7] * 4
    assert lists(Collator(bert)(data))["input_ids"][1][1:] == [0] * 4


def test_each_column_has_its_own_pad_id(gpt2, bert):
    data = tokenized(gpt2, keep_text=True).tokenize(bert, prefix="b_", progress=False)
    batch = pad_batch(data.rename_columns({"b_input_ids": "other"}), pad_to_multiple_of=8)
    assert (batch["input_ids"][1, -1], batch["other"][1, -1]) == (gpt2.eos_token_id, 0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_the_noted_special_tokens(side, bert):
    tokenizer = changed(bert, truncation_side=side)
    batch = pad_batch(tokenized(tokenizer), max_length=4, truncation=True)
    expected = tokenizer(TEXTS, max_length=4, truncation=True, padding=True)
    assert batch["input_ids"].tolist() == expected["input_ids"]


def test_a_cached_result_has_the_settings_of_this_call(gpt2, left, tmp_path):
    tokenized(gpt2, cache_dir=tmp_path)
    data = pickle.loads(pickle.dumps(tokenized(left, cache_dir=tmp_path)))
    assert pad_batch(data)["attention_mask"][1].tolist() == [0, 0, 0, 0, 1]
    assert len([entry for entry in tmp_path.iterdir() if entry.is_dir()]) == 1


def test_settings_that_differ_must_be_settled(gpt2, left):
    both = Dataset([tokenized(gpt2), tokenized(left)])
    with pytest.raises(DataError, match="padding_side"):
        pad_batch(both)
    assert pad_batch(both, padding_side="left")["attention_mask"][1, 0] == 0


JOINS = {
    "views": lambda a, b, folder: Dataset([a, b]),
    "packs": lambda a, b, folder: Dataset([a.pack(8), b.pack(8)]),
    "mix": lambda a, b, folder: mix([a, b], [1, 1]),
    "folders": lambda a, b, folder: Dataset([saved(a, folder / "a"), saved(b, folder / "b")]),
    "stream": lambda a, b, folder: Stream([saved(a, folder / "a"), saved(b, folder / "b")]),
    "stream mix": lambda a, b, folder: mix([Stream(a), Stream(b)], [1, 1]),
}


@pytest.mark.parametrize("join", JOINS)
def test_different_vocabularies_are_not_joined(join, gpt2, bert, tmp_path):
    with pytest.raises(DataError, match="different vocabularies"):
        list(JOINS[join](tokenized(gpt2), tokenized(bert), tmp_path))


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.slow
def test_added_tokens_are_no_conflict(join, gpt2, tmp_path):
    extended = copy.deepcopy(gpt2)
    extended.add_special_tokens({"pad_token": "<pad>"})
    extended.add_tokens(["<tool>", "hello"])
    both = JOINS[join](tokenized(gpt2), tokenized(extended), tmp_path)
    (batch,) = Loader(both, Collator(pad_to_multiple_of=16), batch_size=8)
    assert batch["input_ids"][0, -1] == extended.pad_token_id


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_a_separator_must_be_a_token(kind, gpt2):
    data = kind(tokenized(gpt2))
    assert list(data.pack(8, separator=50256))
    with pytest.raises(DataError, match="separator is 50257.*50,257"):
        list(data.pack(8, separator=50257))


def test_the_command_refuses_such_a_separator(gpt2, tmp_path, capsys):
    folder = saved(tokenized(gpt2), tmp_path / "ids")
    assert main(
        ["pack", str(folder), str(tmp_path / "packs"), "--length", "8", "--separator", "502560"]
    )
    assert "--separator is 502560" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"padding_free": True}, {"return_position_ids": True}])
def test_robertas_first_position_must_be_given(options):
    roberta = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    for tokenizer, data in [(None, tokenized(roberta)), (roberta, {"input_ids": [[0, 2]]})]:
        with pytest.raises(DataError, match="position_ids_start=2"):
            Collator(tokenizer, **options)(data)
        assert Collator(tokenizer, position_ids_start=2, **options)(data)["position_ids"][0, 0] == 2


@pytest.fixture
def play(tmp_path):
    (tmp_path / "play.txt").write_bytes(b"To be\r\nor not\n\nto be")
    return tmp_path / "play.txt"


def opened(kind, path, **options):
    if kind == "cached":
        return Dataset(path, cache_dir=path.parent / "cache", **options)
    return {"dataset": Dataset, "stream": Stream}[kind](path, **options)


@pytest.mark.parametrize("kind", ["dataset", "cached", "stream"])
def test_lines_do_not_run_together(kind, play, gpt2, bert):
    lines = opened(kind, play).tokenize(gpt2)
    for options in ({"strategy": "concat"}, {"boundaries": False}):
        with pytest.raises(DataError, match="separator.*keep_linebreaks"):
            list(lines.pack(64, **options))
    assert list(lines.pack(64))
    assert list(lines.pack(64, strategy="concat", separator=gpt2.eos_token_id))
    assert list(opened(kind, play).tokenize(bert).pack(64, strategy="concat"))

    whole = opened(kind, play, read_options={"keep_linebreaks": True})
    (block,) = whole.tokenize(gpt2).pack(64, strategy="concat")
    assert gpt2.decode(block["input_ids"]) == "To be\nor not\n\nto be"


def test_line_breaks_are_kept_as_datasets_keeps_them(play, tmp_path):
    stock = datasets.Dataset.from_text(str(play), keep_linebreaks=True, cache_dir=tmp_path)
    assert list(Dataset(play, read_options={"keep_linebreaks": True})) == list(stock)


def test_a_transform_may_put_the_line_breaks_back(play, gpt2):
    def with_breaks(batch):
        return batch.set_column(0, "text", pc.binary_join_element_wise(batch["text"], "", "\n"))

    (block,) = Stream(play, transform=with_breaks).tokenize(gpt2).pack(64, strategy="concat")
    assert gpt2.decode(block["input_ids"]) == "To be\nor not\n\nto be\n"


def test_a_state_knows_whether_line_breaks_were_kept(play, gpt2):
    kept = Stream(play, read_options={"keep_linebreaks": True})
    state = Loader(Stream(play), list, batch_size=1).state_dict()
    with pytest.raises(ValueError, match="keep_linebreaks"):
        Loader(kept, list, batch_size=1).load_state_dict(state)


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_bad_read_options(kind, play):
    with pytest.raises(TypeError, match="'linebreaks'.*keep_linebreaks"):
        kind(play, read_options={"linebreaks": True})
    with pytest.raises(ValueError, match="read_options"):
        kind({"text": ["a"]}, read_options={"keep_linebreaks": True})


@pytest.mark.parametrize(
    ("stored", "problem"), [("[", "cannot be read"), ('{"version":2}', "upgrade")]
)
def test_notes_that_cannot_be_read(stored, problem):
    table = pa.table({"input_ids": [[5]]}, metadata={"padwise.notes": stored})
    with pytest.raises(DataError, match=problem):
        pad_batch(table)


CHATS = Dataset({"input_ids": [[1, 2, 3]] * 3, "assistant_masks": [[False, False, True]] * 3})
ANSWERS = Dataset({"input_ids": [[7, 8, 9]] * 3, "completion_mask": [[0, 1, 0]] * 3})
PLAIN = Dataset({"input_ids": [[4, 5, 6]] * 3})


def folders(sources, folder):
    return [saved(source, folder / str(number)) for number, source in enumerate(sources)]


MASKED_JOINS = {
    "views": lambda sources, folder: Dataset(sources),
    "projected": lambda sources, folder: pickle.loads(
        pickle.dumps(
            Dataset(folders(sources, folder)).add_column("n", range(9)).remove_columns("n")
        )
    ),
    "then packed": lambda sources, folder: Dataset(sources).pack(6),
    "packs": lambda sources, folder: Dataset([source.pack(6) for source in sources]),
    "mix": lambda sources, folder: mix(sources, [1, 1, 1]),
    "saved": lambda sources, folder: Dataset(saved(Dataset(sources), folder, format="parquet")),
    "stream": lambda sources, folder: Stream(folders(sources, folder)),
    "stream packed": lambda sources, folder: Stream(folders(sources, folder)).pack(6),
    "stream saved": lambda sources, folder: Dataset(
        saved(Stream(folders(sources, folder)), folder / "all")
    ),
    "stream mix": lambda sources, folder: mix(list(map(Stream, sources)), [1, 1, 1]).pack(6),
}


@pytest.mark.parametrize("join", MASKED_JOINS)
@pytest.mark.parametrize("sources", [[PLAIN, CHATS, ANSWERS], [ANSWERS, CHATS, PLAIN]])
def test_all_tokens_are_targets_where_a_source_has_no_mask(join, sources, tmp_path):
    loader = Loader(
        MASKED_JOINS[join](sources, tmp_path), Collator(objective="causal"), batch_size=2
    )
    labels = [label for batch in loader for label in batch["labels"].flatten().tolist()]
    assert sorted(label for label in labels if label not in (-100, 4)) == sorted([3, 8, 5, 6] * 3)


@pytest.mark.parametrize("order", [1, -1])
def test_a_stream_packs_a_mask_that_only_some_windows_have(order, tmp_path):
    many = [Dataset([source] * 400) for source in (PLAIN, CHATS)][::order]
    with warnings.catch_warnings(action="error"):
        loader = Loader(
            Stream(folders(many, tmp_path)).pack(3), Collator(objective="causal"), batch_size=50
        )
        labels = {tuple(row) for batch in loader for row in batch["labels"].tolist()}
    assert labels == {(-100, 5, 6), (-100, -100, 3)}


def test_rows_that_were_read_one_by_one_bring_their_notes(gpt2, bert):
    texts = Dataset({"text": ["a b c", "d"]})
    data = texts.tokenize(gpt2, progress=False)
    changed = data.__getitems__([0, 1])
    for row in changed:
        row["weight"] = 1.0
    transformed = Stream(data, transform=lambda batch: {"input_ids": batch["input_ids"]})
    for rows in ([data[0], data[1]], list(data), changed, list(transformed)):
        assert Collator()(rows)["input_ids"][1, -1] == gpt2.eos_token_id
    assert type(pickle.loads(pickle.dumps(data[0]))) is dict
    with pytest.raises(DataError, match="different vocabularies"):
        Collator()([data[0], texts.tokenize(bert, progress=False).select_columns("input_ids")[0]])


def test_a_left_side_for_generating_does_not_shift_the_positions_of_a_loss(gpt2):
    tokenizer = copy.deepcopy(gpt2)
    tokenizer.padding_side = "left"
    data = Dataset({"text": ["a b c", "d e"]}).tokenize(tokenizer, progress=False)
    assert Collator()(data)["attention_mask"][1].tolist() == [0, 1, 1]
    assert Collator(objective="causal")(data)["attention_mask"][1].tolist() == [1, 1, 0]
    places = infer(data, lambda b: {"at": b["input_ids"].ge(0).cumsum(1)}, per_token="at")
    assert places["at"].to_pylist() == [[1, 2, 3], [1, 2]]


def test_saved_blocks_are_cut_as_they_are(bert):
    blocks = Dataset({"text": ["a", "b c d e f g"]}).tokenize(bert).pack(8, strategy="concat")
    batch = Collator(bert, truncation=True, max_length=5)(blocks.to_arrow())
    assert batch["input_ids"][0].tolist() == blocks[0]["input_ids"][:5]


def test_a_separator_may_belong_to_a_source_without_notes(gpt2):
    ids = Dataset({"text": ["a"]}).tokenize(gpt2).select_columns("input_ids")
    packs = Dataset([ids, {"input_ids": [[60000]]}]).pack(8, separator=60001)
    assert packs[0]["input_ids"].count(60001) == 2

"""Each converted collator against the stock one, over random rows and all its options."""

import copy
import dataclasses
import itertools
import pickle
import subprocess
import sys
from importlib.util import find_spec

import datasets
import numpy as np
import pytest
import torch
import transformers
from hf_support import (
    IS_VERSION_4,
    assert_same_batch,
    like,
    needs_version_5,
    preference_collator,
    sft_collator,
    tiny,
    token_lists,
    with_cache_off,
)
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForMultipleChoice,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    DefaultDataCollator,
)
from transformers.data import data_collator
from transformers.utils import PaddingStrategy

import padwise
from padwise.hf import convert

pytestmark = pytest.mark.filterwarnings("ignore:`max_length` is ignored")

ROWS = 24
PADDINGS = [
    {},
    {"padding": "longest", "pad_to_multiple_of": 8},
    {"padding": True, "max_length": 4},
    {"padding": "max_length", "max_length": 15},
    {"padding": PaddingStrategy.MAX_LENGTH, "max_length": 9, "pad_to_multiple_of": 7},
    {"padding": "max_length"},
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module", params=["bert", "gpt2 on the left", "t5"])
def tokenizer(request, bert, gpt2):
    if request.param == "t5":
        return transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    if request.param == "bert":
        return bert
    left = copy.deepcopy(gpt2)
    # An id that the random rows hold too.
    left.pad_token, left.padding_side, left.model_max_length = "(", "left", 20
    return left


def grid(**choices):
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


def check(stock, columns, is_packed=False):
    """Light rows, Python rows and a Loader must all give the stock batch."""
    data = datasets.Dataset.from_dict(columns)
    converted, fast = convert(stock), padwise.Dataset(data)
    order = np.random.default_rng(1).permutation(len(data))
    for indices in np.split(order, [1, 4, 11]):
        expected = stock(data.__getitems__(indices))
        expected = with_cache_off(expected) if is_packed else expected
        assert_same_batch(converted(fast.__getitems__(indices)), expected)
        assert_same_batch(converted(data.__getitems__(indices)), expected)
        loader = padwise.Loader(fast.select(indices), converted, batch_size=len(data), prefetch=0)
        assert_same_batch(next(iter(loader)), expected)


def encoded(rng, **more):
    ids = token_lists(rng, ROWS)
    companions = ("attention_mask", "token_type_ids", "special_tokens_mask")
    return [
        {"input_ids": ids, **more},
        {"input_ids": ids, **more} | {name: like(rng, ids) for name in companions},
    ]


@pytest.mark.parametrize(
    "stock",
    [
        transformers.default_data_collator,
        data_collator.torch_default_data_collator,
        data_collator.numpy_default_data_collator,
        DefaultDataCollator(),
        DefaultDataCollator("np"),
    ],
)
def test_default(stock, rng):
    ids = token_lists(rng, ROWS, 5, 5)
    classes, scores = rng.integers(0, 3, ROWS).tolist(), rng.random(ROWS).tolist()
    others = {
        "input_ids": ids,
        "text": ["a"] * ROWS,
        "nothing": [None] * ROWS,
        "flag": [True, False] * (ROWS // 2),
        "grid": rng.random((ROWS, 2, 3)).tolist(),
    }
    for labels in [
        {},
        {"label": classes},
        {"label": scores},
        {"label": others["flag"]},
        {"label": ids},
        {"label_ids": ids},
        {"label_ids": rng.random((ROWS, 2)).tolist()},
        {"label_ids": rng.integers(0, 9, (ROWS, 2, 2)).tolist()},
        {"label": classes, "label_ids": ids},
        {"label": [None] * ROWS, "label_ids": ids},
        {"labels": ids, "label": classes},
    ]:
        check(stock, others | labels)


@pytest.mark.parametrize("return_tensors", ["pt", "np"])
def test_with_padding(tokenizer, return_tensors, rng):
    classes, pairs = rng.integers(0, 3, ROWS).tolist(), rng.random((ROWS, 2)).tolist()
    labels = [{}, {"label": classes}, {"labels": pairs}, {"label_ids": pairs, "label": classes}]
    for options, more in zip(PADDINGS, itertools.cycle(labels)):
        stock = DataCollatorWithPadding(tokenizer, return_tensors=return_tensors, **options)
        for columns in encoded(rng, weight=rng.random(ROWS).tolist(), **more):
            check(stock, columns)


@pytest.mark.parametrize("padding", [False, "do_not_pad"])
def test_without_padding_rows_must_be_equally_long(bert, padding, rng):
    ids = token_lists(rng, ROWS, 5, 5)
    for kind in DataCollatorWithPadding, DataCollatorForSeq2Seq, DataCollatorForTokenClassification:
        stock = kind(bert, padding=padding, pad_to_multiple_of=4)
        check(stock, {"input_ids": ids, "labels": token_lists(rng, ROWS, 3, 3)})
        with pytest.raises(padwise.DataError, match="'input_ids', row 1"):
            convert(stock)([{"input_ids": [1]}, {"input_ids": [1, 2]}])


def test_a_tokenizer_without_masks_or_a_limit(bert, rng):
    plain = copy.deepcopy(bert)
    plain.model_input_names, plain.model_max_length = ["input_ids"], int(1e30)
    check(DataCollatorWithPadding(plain), {"input_ids": token_lists(rng, ROWS)})
    columns = {"input_ids": token_lists(rng, ROWS, 5, 5), "labels": token_lists(rng, ROWS)}
    check(DataCollatorForSeq2Seq(plain, padding="max_length"), columns)


@pytest.mark.parametrize("return_tensors", ["pt", "np"])
def test_token_classification(tokenizer, return_tensors, rng):
    for number, options in enumerate(PADDINGS):
        stock = DataCollatorForTokenClassification(
            tokenizer, label_pad_token_id=-number, return_tensors=return_tensors, **options
        )
        other = "labels" if IS_VERSION_4 and return_tensors == "np" else "label"
        for columns, name in zip(encoded(rng), ["labels", other], strict=True):
            tags = like(rng, columns["input_ids"], 9)
            check(stock, columns | {name: tags if number % 2 else [row[2:] for row in tags]})
    check(stock, columns)


def test_seq2seq(tokenizer, rng):
    t5 = tiny("t5", "AutoModelForSeq2SeqLM")
    targets = token_lists(rng, ROWS, 14)
    variants = itertools.cycle([{"model": t5}, {"label_pad_token_id": -1, "return_tensors": "np"}])
    for options, variant in zip(PADDINGS, variants, strict=False):
        stock = DataCollatorForSeq2Seq(tokenizer, **options, **variant)
        for labels in {"labels": targets}, {"label": targets}, {"labels": [None] * ROWS}, {}:
            check(stock, encoded(rng, **labels)[bool(options)])


def test_labels_that_have_a_type_but_no_values(bert):
    features = datasets.Dataset.from_dict({"input_ids": [[5]], "labels": [[6]]}).features
    data = datasets.Dataset.from_dict({"input_ids": [[5], [6]], "labels": [None] * 2}, features)
    for stock in DataCollatorForSeq2Seq(bert), DefaultDataCollator():
        assert_same_batch(convert(stock)(data), stock(list(data)))


def test_multiple_choice(tokenizer, rng):
    ids = [token_lists(rng, 3) for _ in range(ROWS)]
    answers = rng.integers(0, 3, ROWS).tolist()
    stored = {
        name: [like(rng, row) for row in ids] for name in ("attention_mask", "token_type_ids")
    }
    for options in PADDINGS:
        stock = DataCollatorForMultipleChoice(tokenizer, **options)
        check(stock, {"input_ids": ids, "label": answers, "prior": rng.random((ROWS, 3)).tolist()})
        check(stock, {"input_ids": ids, "labels": answers, **stored})


@pytest.mark.parametrize("options", grid(pad_to_multiple_of=[None, 8], return_tensors=["pt", "np"]))
def test_causal_language_modeling(tokenizer, options, rng):
    stock = DataCollatorForLanguageModeling(tokenizer, mlm=False, **options)
    for columns in encoded(rng, labels=token_lists(rng, ROWS, 3, 3)):
        columns["input_ids"][0][0] = tokenizer.pad_token_id
        check(stock, columns)
    assert_same_batch(convert(stock)(columns["input_ids"]), stock(columns["input_ids"]))


@pytest.mark.parametrize("stored_mask", [False, True])
def test_masking_spares_the_same_tokens(bert, stored_mask, rng):
    """With a probability of 1, nothing is left to chance."""
    stock = DataCollatorForLanguageModeling(
        bert, mlm_probability=1, mask_replace_prob=1, random_replace_prob=0, pad_to_multiple_of=4
    )
    columns = encoded(rng)[stored_mask]
    for row in columns["input_ids"][::2]:
        row[-1] = bert.unk_token_id
    check(stock, columns)


def test_masking_asks_the_tokenizer_what_to_spare(bert, rng):
    own = copy.copy(bert)
    own.get_special_tokens_mask = lambda ids, **_: [int(id % 3 == 0) for id in ids]
    stock = DataCollatorForLanguageModeling(
        own, mlm_probability=1, mask_replace_prob=1, random_replace_prob=0
    )
    check(stock, {"input_ids": token_lists(rng, ROWS)})


@pytest.mark.parametrize(
    "options", [{}, {"mlm_probability": 0.4, "mask_replace_prob": 0.3, "random_replace_prob": 0.5}]
)
def test_masking_has_the_stock_distribution(bert, texts, options):
    encoding = bert(texts[:600], truncation=True, max_length=128)
    rows = list(datasets.Dataset.from_dict(encoding))
    stock = DataCollatorForLanguageModeling(bert, seed=0, **options)

    def shares(batch):
        chosen = batch["labels"] != -100
        ids, labels = batch["input_ids"][chosen], batch["labels"][chosen]
        masked, kept = ids == bert.mask_token_id, ids == labels
        mean_random_id = ids[~masked & ~kept].float().mean() / len(bert)
        rate = chosen.sum() / batch["attention_mask"].sum()
        return [float(it) for it in (rate * 3, masked.float().mean(), kept.float().mean())] + [
            float(mean_random_id) / 2
        ]

    assert shares(convert(stock)(rows)) == pytest.approx(shares(stock(rows)), abs=0.03)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_whole_word_masking_has_the_stock_words(name, request):
    tokenizer = copy.deepcopy(request.getfixturevalue(name))
    tokenizer.add_special_tokens({"mask_token": "[MASK]", "pad_token": "[PAD]"})
    text = "Unbelievably, naïve tokenizers split 🦀 (twice)"
    row = dict(tokenizer(text, return_offsets_mapping=True))
    stock = DataCollatorForLanguageModeling(
        tokenizer,
        whole_word_mask=True,
        mlm_probability=0.5,
        mask_replace_prob=1,
        random_replace_prob=0,
        seed=0,
    )

    def masked_together(batch):
        chosen = batch["labels"] != -100
        assert (batch["input_ids"][chosen] == tokenizer.mask_token_id).all()
        assert chosen.float().mean(0).max() == pytest.approx(0.5, abs=0.15)
        return (chosen[:, 1:] == chosen[:, :-1]).all(0).tolist()

    assert masked_together(convert(stock)([row] * 200)) == masked_together(stock([row] * 200))


def test_a_seed_fixes_the_masks_but_they_differ_by_batch(bert, rng):
    rows = [{"input_ids": ids} for ids in token_lists(rng, ROWS)]
    first, second = (convert(DataCollatorForLanguageModeling(bert, seed=3)) for _ in range(2))
    batch = first(rows)
    assert_same_batch(second(rows), batch)
    assert not torch.equal(first(rows)["labels"], batch["labels"])


def test_flattening(rng):
    ids = token_lists(rng, ROWS)
    if not IS_VERSION_4:
        ids[np.random.default_rng(1).permutation(ROWS)[5]] = []
    flags = [False, True]
    for options in [
        *grid(return_position_ids=flags, return_flash_attn_kwargs=flags, return_seq_idx=flags),
        {"separator_id": -1} | ({} if IS_VERSION_4 else {"position_ids_start": 2}),
        {"return_tensors": "np", "return_flash_attn_kwargs": True, "return_seq_idx": True},
    ]:
        stock = DataCollatorWithFlattening(**options)
        labelled = {"labels": like(rng, ids), "attention_mask": like(rng, ids)}
        for more in {"text": ["a"] * ROWS}, labelled:
            check(stock, {"input_ids": ids, **more}, is_packed=True)


SFT_OPTIONS = grid(
    padding_free=[False, True], return_position_ids=[False, True], pad_to_multiple_of=[None, 8]
)


@pytest.mark.parametrize("options", SFT_OPTIONS)
def test_sft(options, rng):
    stock = sft_collator(pad_token_id=7, **options)
    lengths = [rng.integers(1, 5, rng.integers(1, 4)).tolist() for _ in range(ROWS)]
    ids = [rng.integers(0, 9, sum(row)).tolist() for row in lengths]
    ignored = {"attention_mask": like(rng, ids), "completion_mask": like(rng, ids)}
    labels = [[-100 if token % 3 else token for token in row] for row in ids]
    for more in ignored, {"labels": labels}:
        check(stock, {"input_ids": ids, **more}, is_packed=options["padding_free"])
        check(stock, {"input_ids": ids, "seq_lengths": lengths, **more}, is_packed=True)


@pytest.mark.parametrize("boundaries", [False, True])
def test_packed_views(boundaries, rng):
    packs = padwise.Dataset({"input_ids": token_lists(rng, ROWS)})
    packs = packs.pack(20, separator=2, boundaries=boundaries)
    stock, rows = sft_collator(pad_token_id=0), list(packs)
    expected = with_cache_off(stock(rows)) if boundaries else stock(rows)
    assert_same_batch(convert(stock)(packs), expected)
    if boundaries:
        # The stock flattening collator would take a pack for one document, so it gets those apart.
        rows = [
            {"input_ids": ids.tolist()}
            for row in rows
            for ids in np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1])
        ]
    stock = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    assert_same_batch(convert(stock)(packs), with_cache_off(stock(rows)))


@pytest.mark.parametrize(
    "options",
    grid(
        max_length=[None, 9],
        truncation_mode=["keep_start", "keep_end"],
        pad_to_multiple_of=[None, 4],
    ),
)
def test_preference(options, rng):
    stock = preference_collator(pad_token_id=7, **options)
    columns = {
        "prompt_ids": token_lists(rng, ROWS, shortest=0),
        "chosen_ids": token_lists(rng, ROWS),
        "rejected_ids": token_lists(rng, ROWS),
        "prompt": ["a"] * ROWS,
    }
    check(stock, columns)
    logps = {name: rng.random(ROWS).tolist() for name in ("ref_chosen_logps", "ref_rejected_logps")}
    check(stock, columns | logps)


def test_on_plain_data_the_padwise_forms_give_the_stock_tensors(bert, rng):
    """The table in docs/hugging-face.md."""
    ids = {"input_ids": token_lists(rng, ROWS)}
    tagged = ids | {"labels": like(rng, ids["input_ids"])}
    choices = {"input_ids": [token_lists(rng, 3) for _ in range(ROWS)], "label": [1] * ROWS}
    flattening = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    causal = {"objective": "causal"}
    for stock, options, columns in [
        (DataCollatorWithPadding(bert), {}, ids | {"label": [1] * ROWS}),
        (DataCollatorForTokenClassification(bert), {}, tagged),
        (DataCollatorForSeq2Seq(bert), {}, ids | {"labels": token_lists(rng, ROWS, 30)}),
        (DataCollatorForMultipleChoice(bert), {}, choices),
        (DataCollatorForLanguageModeling(bert, mlm=False), causal, ids),
        (flattening, causal | {"padding_free": True}, ids),
        *([(sft_collator(bert.pad_token_id), causal, tagged)] if find_spec("trl") else []),
    ]:
        batch = padwise.Collator(bert, **options)(columns)
        batch.pop("use_cache", None)
        assert_same_batch(batch, stock(list(datasets.Dataset.from_dict(columns))))


@pytest.fixture
def every_kind(bert, rng):
    """Stock collators, each with rows that it takes."""
    ids = {"input_ids": token_lists(rng, ROWS)}
    pairs = {name: token_lists(rng, ROWS) for name in ("prompt_ids", "chosen_ids", "rejected_ids")}
    kinds = [
        (DataCollatorWithPadding(bert, pad_to_multiple_of=8), ids),
        (DataCollatorWithPadding(bert, padding="max_length", max_length=30), ids),
        (
            DataCollatorForSeq2Seq(bert, tiny("t5", "AutoModelForSeq2SeqLM")),
            ids | {"labels": ids["input_ids"]},
        ),
        (DataCollatorForLanguageModeling(bert, seed=0), ids),
        (DataCollatorWithFlattening(), ids),
    ]
    if find_spec("trl"):
        kinds.append((sft_collator(0, padding_free=True, pad_to_multiple_of=8), ids))
        kinds.append((preference_collator(0, max_length=14, pad_to_multiple_of=4), pairs))
    return kinds


def test_used_collators_pickle(every_kind):
    for stock, columns in every_kind:
        converted = convert(stock)
        converted(columns)
        copied = pickle.loads(pickle.dumps(converted))
        data = padwise.Dataset(columns)
        got, expected = (
            next(iter(padwise.Loader(data, it, batch_size=9))) for it in (copied, converted)
        )
        assert_same_batch(got, expected)


def test_a_token_budget_counts_what_is_built(every_kind):
    for stock, columns in every_kind:
        loader = padwise.Loader(padwise.Dataset(columns), convert(stock), max_tokens=64)
        assert 32 < max(batch["input_ids"].numel() for batch in loader) <= 64


def test_the_tokenizer_is_kept(bert):
    assert convert(DataCollatorWithPadding(bert)).tokenizer is bert


@pytest.mark.parametrize(
    ("kind", "rows", "message"),
    [
        (DataCollatorWithPadding, [{"input_ids": [1], "text": "a"}], "'text' holds string"),
        (DataCollatorWithPadding, [{"ids": [1]}], "no column 'input_ids'"),
        (
            DataCollatorWithPadding,
            [{"input_ids": [1], "labels": [1]}, {"input_ids": [1, 2], "labels": [1, 2]}],
            "'labels', row 1",
        ),
        (
            DataCollatorWithPadding,
            [{"input_ids": [1], "x": [[1]]}, {"input_ids": [1], "x": [[1], [2]]}],
            "'x', row 1",
        ),
        (
            DataCollatorForMultipleChoice,
            [{"input_ids": [[1], [2]], "label": 0}, {"input_ids": [[1]], "label": 0}],
            "row 1: has 1 choices",
        ),
        (
            DataCollatorForMultipleChoice,
            [{"input_ids": [[1], [2]], "label": 0, "id": 7}],
            "'id' needs a value for each choice",
        ),
        (
            DataCollatorForTokenClassification,
            [{"input_ids": [1], "labels": [1, 2]}, {"input_ids": [1], "labels": [1]}],
            "longer than any",
        ),
        pytest.param(
            lambda _: DataCollatorWithFlattening(),
            [{"input_ids": []}],
            "empty in every row",
            marks=needs_version_5("it takes them"),
        ),
        (lambda _: DefaultDataCollator(), [{"input_ids": [1], "x": object()}], "'x' holds"),
        (lambda _: DefaultDataCollator(), [{"input_ids": [1], "label": "a"}], "'label' holds"),
    ],
)
def test_rows_that_the_stock_collator_refuses(bert, kind, rows, message):
    stock = kind(bert)
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError)):
        stock(copy.deepcopy(rows))
    with pytest.raises(padwise.DataError, match=message):
        convert(stock)(rows)


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="datasets has no Json feature")
def test_the_default_collator_does_not_drop_json_as_text():
    features = datasets.Features({"x": datasets.Value("int64"), "labels": datasets.Json()})
    data = datasets.Dataset.from_dict({"x": [5], "labels": [1]}, features)
    assert "labels" in DefaultDataCollator()(list(data))
    with pytest.raises(padwise.DataError, match="'labels' holds"):
        convert(DefaultDataCollator())(data)


def test_other_collators_are_refused(bert):
    class Mine(DataCollatorWithPadding):
        pass

    with pytest.raises(TypeError, match="subclass of DataCollatorWithPadding"):
        convert(Mine(bert))
    for other in None, lambda rows: rows, DataCollatorWithPadding, padwise.Collator():
        with pytest.raises(TypeError, match="cannot convert"):
            convert(other)


def test_a_replaced_method_is_refused(bert):
    stock = DataCollatorForLanguageModeling(bert)
    stock.torch_mask_tokens = lambda inputs, **_: (inputs, inputs)
    with pytest.raises(TypeError, match="torch_mask_tokens"):
        convert(stock)


def test_an_option_of_another_release_is_refused(monkeypatch):
    newer = dataclasses.make_dataclass("DefaultDataCollator", ["return_tensors", "shift"])
    monkeypatch.setattr(data_collator, "DefaultDataCollator", newer)
    with pytest.raises(TypeError, match="option 'shift'"):
        convert(newer("pt", True))
    # The options of this one are no fields.
    stock = DataCollatorWithFlattening()
    monkeypatch.setattr(DataCollatorWithFlattening, "__init__", lambda *args, shift=True: None)
    with pytest.raises(TypeError, match="option 'shift'"):
        convert(stock)


def test_what_pads_by_its_own_rules_is_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n")
    layout = transformers.LayoutLMv2Tokenizer(str(tmp_path / "vocab.txt"))
    for padder in transformers.Wav2Vec2FeatureExtractor(), layout:
        with pytest.raises(TypeError, match="rules of its own"):
            convert(DataCollatorWithPadding(padder))


def test_settings_that_cannot_work_are_refused(gpt2):
    with pytest.raises(ValueError, match="pad token"):
        convert(DataCollatorWithPadding(gpt2))
    with pytest.raises(ValueError, match="return_tensors"):
        convert(sft_collator(0, return_tensors="np"))
    with pytest.raises(ValueError, match="truncation_mode"):
        convert(preference_collator(0, max_length=4, truncation_mode="middle"))


def test_the_module_loads_on_first_use_and_needs_no_trl():
    script = """
import sys
sys.modules["trl"] = None
import padwise
assert not {"padwise.hf", "padwise.ray"} & sys.modules.keys()
assert not hasattr(padwise, "other")
convert = padwise.hf.convert
assert not {"torch", "transformers", "datasets"} & sys.modules.keys()
from transformers import default_data_collator
assert convert(default_data_collator)([{"label": 1}])["labels"].tolist() == [1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_ranks_with_one_seed_draw_the_same_masks_as_stock_ones_do(bert, monkeypatch):
    rows = [{"input_ids": list(range(1000, 1100))}]

    def labels(rank):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(0)
        stocks = (transformers.DataCollatorForLanguageModeling(bert, seed=it) for it in (3, None))
        return [convert(stock)(rows)["labels"].tolist() for stock in stocks]

    assert labels(0) == labels(1)

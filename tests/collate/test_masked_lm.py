import copy
import pickle

import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

from padwise import Collator, DataError, Dataset, MaskedLM, Stream


@pytest.fixture(scope="module")
def encoded(bert, texts):
    options = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    return bert(texts[:1200], truncation=True, max_length=128, **options)


@pytest.fixture(scope="module")
def table(encoded):
    return pa.table(dict(encoded))


def masked(tokenizer, data, *args, seed=0, **options):
    return Collator(tokenizer, objective=MaskedLM(*args, seed=seed, **options))(data)


@pytest.mark.parametrize("whole_word", [False, True])
@pytest.mark.parametrize("rates", [(0.15, 0.8, 0.1), (0.5, 0.3, 0.5)])
def test_rates(bert, table, whole_word, rates):
    plain = Collator(bert)(table)
    shares = {"mask_replace_prob": rates[1], "random_replace_prob": rates[2]}
    batch = masked(bert, table, rates[0], whole_word=whole_word, **shares)
    assert batch.keys() == {"input_ids", "token_type_ids", "attention_mask", "labels"}
    chosen, ids, original = batch["labels"] != -100, batch["input_ids"], plain["input_ids"]
    assert torch.equal(torch.where(chosen, batch["labels"], ids), original)
    assert chosen.sum() / (plain["special_tokens_mask"] == 0).sum() == pytest.approx(rates[0], 0.06)
    is_mask, is_kept = ids[chosen] == bert.mask_token_id, ids[chosen] == original[chosen]
    assert is_mask.float().mean() == pytest.approx(rates[1], abs=0.02)
    assert (~is_mask & ~is_kept).float().mean() == pytest.approx(rates[2], abs=0.02)
    assert 0.45 < ids[chosen][~is_mask & ~is_kept].float().mean() / len(bert) < 0.55


@pytest.mark.parametrize("whole_word", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_special_tokens_and_padding_are_never_chosen(bert, whole_word, side):
    columns = {
        "input_ids": [[101, 2000, 102, 2001, 2002, 2003], [2004]],
        "attention_mask": [[1, 1, 1, 1, 1, 0], [1]],
        "special_tokens_mask": [[0, 0, 0, 1, 0, 0], [0]],
    }
    objective = MaskedLM(1, whole_word=whole_word)
    options = {"pad_value": 2005, "padding_side": side, "dtype": "int32"}
    labels = Collator(bert, objective=objective, **options)(columns)["labels"]
    assert labels[labels != -100].tolist() == [2000, 2002, 2004]
    assert (masked(bert, columns, 0)["labels"] == -100).all()


def test_a_separator_counts_as_special(bert):
    packs = Dataset({"input_ids": [[2000], [2001]]}).pack(4, strategy="concat", separator=2002)
    assert masked(bert, packs, 1)["labels"].tolist() == [[2000, -100, 2001, -100]]


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_streamed_and_saved_packs_keep_their_separator_special(bert, tmp_path, format):
    stream = Stream({"input_ids": [[2000], [2001]]}).pack(4, strategy="concat", separator=2002)
    stream.save(tmp_path / "packs", format=format, progress=False)
    for packs in (list(stream.shuffle(0)), Dataset(tmp_path / "packs")):
        assert masked(bert, packs, 1)["labels"].tolist() == [[2000, -100, 2001, -100]]


def check_whole_words(encoded, labels):
    words = []
    for row, chosen in enumerate((labels != -100).tolist()):
        by_word = {}
        for word, is_chosen in zip(encoded.word_ids(row), chosen, strict=False):
            by_word.setdefault(word, []).append(is_chosen)
        words += [flags for word, flags in by_word.items() if word is not None]
        assert len(by_word) < 60 or 0 < sum(chosen) < len(encoded.word_ids(row)) - 2
    assert all(len(set(flags)) == 1 for flags in words)
    assert sum(flags[0] for flags in words if len(flags) > 1) > 100


@pytest.mark.parametrize("columns", [["input_ids"], ["input_ids", "offset_mapping"]])
def test_words_are_masked_whole(bert, encoded, table, columns):
    check_whole_words(encoded, masked(bert, table.select(columns), 0.5, whole_word=True)["labels"])


def test_words_of_a_byte_level_vocabulary(gpt2, texts):
    tokenizer = copy.deepcopy(gpt2)
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    prose = [" ".join(text.split()) for text in texts[:600]]
    encoded = tokenizer(prose, truncation=True, max_length=128, return_offsets_mapping=True)
    check_whole_words(encoded, masked(tokenizer, encoded, 0.5, whole_word=True)["labels"])


def test_seeds(bert, table, monkeypatch):
    def labels(collator):
        return collator(table.slice(0, 20))["labels"].tolist()

    seeded = pickle.loads(pickle.dumps(Collator(bert, objective=MaskedLM(seed=1))))
    first = labels(seeded)
    assert labels(Collator(bert, objective=MaskedLM(seed=1))) == first != labels(seeded)
    assert labels(Collator(bert, objective=MaskedLM(seed=2))) != first

    def under_torch_seed(seed):
        torch.manual_seed(seed)
        return labels(Collator(bert, objective=MaskedLM()))

    drawn = under_torch_seed(0)
    assert under_torch_seed(0) == drawn != under_torch_seed(1)
    monkeypatch.setenv("RANK", "1")
    assert under_torch_seed(0) != drawn
    assert labels(Collator(bert, objective=MaskedLM(seed=1))) != first


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("persistent", [False, True])
def test_masks_differ_by_batch_epoch_and_worker(bert, seed, persistent):
    same_rows = Dataset({"input_ids": [list(range(2000, 2300))] * 4})
    collator = Collator(bert, objective=MaskedLM(seed=seed))
    loader = DataLoader(
        same_rows, collate_fn=collator, num_workers=2, persistent_workers=persistent
    )
    masks = {tuple(batch["labels"][0].tolist()) for _ in range(2) for batch in loader}
    assert len(masks) == 8


def test_packed_batches_need_consent(bert):
    packs = Dataset({"input_ids": [[2000, 2001], [2002]]}).pack(4)
    with pytest.raises(DataError, match="boundaries=False"):
        masked(bert, packs)
    for option in "padding_free", "pack_rows":
        with pytest.raises(ValueError, match="boundaries=False"):
            Collator(bert, objective=MaskedLM(), **{option: True})
    batch = Collator(bert, objective=MaskedLM(1), position_ids_start=2)(packs)
    assert batch["position_ids"].tolist() == [[2, 3, 2]]
    assert batch["labels"].tolist() == [[2000, 2001, 2002]]
    assert batch["use_cache"] is False


@pytest.mark.parametrize("whole_word", [False, True])
def test_packed_rows_hide_their_own_tokens(bert, whole_word):
    rows = bert(["Unaffable.", "Tokenizers split uncommon words into several pieces.", "No"])
    options = {"pack_rows": True, "position_ids_start": 0}
    ids = Collator(bert, **options)(dict(rows))["input_ids"]
    batch = Collator(bert, objective=MaskedLM(1, whole_word=whole_word), **options)(dict(rows))
    is_special = torch.isin(ids, torch.tensor(bert.all_special_ids))
    assert len(ids) == 2
    assert batch["labels"].tolist() == ids.masked_fill(is_special, -100).tolist()


@pytest.mark.parametrize(
    "options", [{"probability": 1.5}, {"probability": float("nan")}, {"random_replace_prob": 0.3}]
)
def test_bad_probabilities(options):
    with pytest.raises(ValueError, match="prob"):
        MaskedLM(**options)

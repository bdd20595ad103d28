"""Pickles and loader states as users store them, and what each must give once it is loaded.

The files in tests/fixtures were written by the release that each names, and are never rewritten.
When a stored format gets a new version, add its samples with one of:

    python tests/stored/stored_samples.py pickles tests/fixtures/pickles-vN
    python tests/stored/stored_samples.py states tests/fixtures/loader-states-vN.json
"""

import itertools
import json
import os
import pickle
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import padwise
from padwise import BatchSampler, Collator, Dataset, Loader, MaskedLM, Stream, mix

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [[100 * (row + 10) + at for at in range(row * 7 % 9 + 1)] for row in range(40)]
TABLE = pa.table({"input_ids": pa.array(ROWS, pa.list_(pa.int32()))})


def write_sources(folder):
    """The same bytes and times in any folder, since a stored file is known by them."""
    for name in ("saved-v1-arrow", "saved-v1-parquet"):
        shutil.copytree(FIXTURES / name, folder / name)
    (folder / "lines").mkdir()
    for part, (start, stop) in enumerate([(0, 14), (14, 17), (17, 40)]):
        lines = (json.dumps({"input_ids": row}) + "\n" for row in ROWS[start:stop])
        (folder / "lines" / f"{part}.jsonl").write_text("".join(lines), newline="")
    tokens, lengths = list(itertools.chain(*ROWS)), list(map(len, ROWS))
    pointers = [2 * sum(lengths[:row]) for row in range(40)]
    index = struct.pack("<QBQQ40i42q", 1, 8, 40, 2, *lengths, *pointers, 0, 40)
    (folder / "megatron.idx").write_bytes(b"MMIDIDX\0\0" + index)
    (folder / "megatron.bin").write_bytes(struct.pack(f"<{len(tokens)}H", *tokens))
    np.save(folder / "tokens.npy", np.array(tokens[:60], np.uint16).reshape(10, 6))
    write_uneven_sources(folder)
    for path in folder.rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))


def write_uneven_sources(folder):
    """Files of several parts whose rows get shorter, and a sorted file of one long part."""
    (folder / "uneven").mkdir()
    for name, lengths in {"a": [4000] * 8 + [400] * 40, "b": [100] * 9, "c": [3000] * 14}.items():
        rows = (
            {"input_ids": [len(lengths), at], "text": "word " * n} for at, n in enumerate(lengths)
        )
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / "uneven" / f"{name}.jsonl").write_text(lines, newline="")
    (folder / "sorted.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(40_010)), newline="")


def read_table():
    return TABLE.to_batches(11)


def iterable_dataset():
    import datasets

    return datasets.Dataset.from_dict({"input_ids": ROWS}).to_iterable_dataset(4)


def drop_short_rows(batch):
    return {"input_ids": [row for row in batch["input_ids"].to_pylist() if len(row) > 2]}


class NamedCollator(Collator):
    """A user's subclass, with an attribute of its own."""

    def __init__(self, name):
        super().__init__(pad_value=7)
        self._name = name

    def __call__(self, rows):
        return {**super().__call__(rows), "name": self._name}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def advanced(run, batches=3):
    run.set_epoch(1)
    list(itertools.islice(run, batches))
    return run


def resumed(run):
    run.load_state_dict(advanced(run).state_dict())
    return run


def pickled_objects(folder, tokenizer):
    import datasets
    import transformers
    from trl.trainer import dpo_trainer, sft_trainer

    data, lines, convert = Dataset(TABLE), Stream(folder / "lines"), padwise.hf.convert
    labelled = Dataset({"input_ids": ROWS, "labels": ROWS, "position_ids": ROWS})
    masking = Collator(tokenizer, objective=MaskedLM(0.5, seed=1))
    masking(COLLATED)
    later_epoch = lines.shuffle(5, 16)
    later_epoch.set_epoch(2)
    read_packs = lines.shuffle(5, 16).pack(24)
    list(read_packs)
    shard = folder / "saved-v1-arrow" / "data-00000-of-00002.arrow"
    indexed = Dataset(folder / "megatron")
    mixed = mix([indexed.pack(16, separator=1), data.pack(24)], [1, 2], source_column="source")
    return {
        "collator": Collator(pad_value={"input_ids": 9}, max_length=4, truncation=True),
        "collator-causal": Collator(tokenizer, objective="causal", padding_free=True),
        "collator-packing": Collator(objective="causal", pack_rows=True),
        "collator-masking": masking,
        "collator-roles": Collator(
            tokenizer,
            roles={"labels": "per_token"},
            max_length=4,
            truncation=True,
            keep_special_tokens=True,
            float_dtype="float64",
        ),
        "collator-padding": convert(transformers.DataCollatorWithPadding(tokenizer, "longest", 8)),
        "collator-seq2seq": convert(
            transformers.DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=12)
        ),
        "collator-tokens": convert(transformers.DataCollatorForTokenClassification(tokenizer)),
        "collator-lm": convert(transformers.DataCollatorForLanguageModeling(tokenizer, seed=3)),
        "collator-flattening": convert(transformers.DataCollatorWithFlattening()),
        "collator-sft": convert(sft_trainer.DataCollatorForLanguageModeling(0, padding_free=True)),
        "collator-dpo": convert(dpo_trainer.DataCollatorForPreference(0, max_length=6)),
        "batch": padwise.pad_batch({"input_ids": ROWS[:3], "name": ["a", "b", "c"]}),
        "dataset": data.shuffle(0).select(range(12)),
        "dataset-packed": labelled.pack(16, separator=1).shuffle(0),
        "dataset-concat": data.pack(16, strategy="concat"),
        "dataset-arrow": Dataset(folder / "saved-v1-arrow").shuffle(1),
        "dataset-columns": Dataset(Dataset(folder / "saved-v1-parquet"), columns=["input_ids"]),
        "dataset-lines": Dataset(folder / "lines").pack(32),
        "dataset-hugging-face": Dataset(datasets.Dataset.from_file(str(shard))),
        "dataset-megatron": indexed.rename_columns({"input_ids": "ids"}).add_column("a", range(40)),
        "dataset-flat": Dataset.from_tokens(folder / "megatron.bin", dtype="uint16", length=32),
        "dataset-mixed": mixed,
        "report-mixed": mixed.report,
        "stream-mixed": mix([lines, Stream(folder / "megatron")], [1, 2], size=300),
        "report": data.pack(16).report,
        "stream": later_epoch,
        "stream-packed": read_packs,
        "stream-dataset": Stream(data, batch_size=7).pack(16, strategy="concat").shuffle(1, 4),
        "stream-function": Stream(read_table, transform=drop_short_rows, num_threads=2),
        "stream-shard": lines.shuffle(5).shard(2, 1),
        "loader-columns": resumed(
            Loader(labelled, max_tokens=60, length_columns=["input_ids", "labels"])
        ),
        "sampler": resumed(BatchSampler(data.lengths(), max_tokens=30, group_by_length=True)),
        "loader": resumed(Loader(data, masking, max_tokens=30, shuffle=True)),
        "loader-stream": resumed(Loader(lines.pack(16), batch_size=2, shuffle=True)),
        "collator-default": convert(transformers.default_data_collator),
        "collator-choices": convert(transformers.DataCollatorForMultipleChoice(tokenizer)),
        "collator-subclass": NamedCollator("mine"),
        **reports_and_errors(folder, tokenizer, mixed),
        **further_datasets(folder),
        **further_streams(folder, tokenizer),
    }


def reports_and_errors(folder, tokenizer, mixed):
    errors = {}
    for name, source in {
        "error-data": folder / "megatron.idx",
        "error-glob": folder / "z*",
    }.items():
        try:
            Dataset(source, columns=["absent"])
        except padwise.DataError as error:
            errors[name] = error
    return {
        "objective": MaskedLM(0.3, whole_word=True, seed=2),
        "report-source": mixed.report[0],
        "shown": padwise.show(padwise.pad_batch(COLLATED), tokenizer),
        **errors,
    }


def further_datasets(folder):
    import datasets

    data = Dataset(TABLE)
    in_memory = datasets.Dataset.from_dict({"input_ids": ROWS, "number": range(40)})
    first_mix = mix({"a": data, "b": data}, {"a": 1, "b": 2}, size=100)
    return {
        "dataset-in-memory": Dataset(in_memory.select([5, 3, 8])),
        "dataset-npy": Dataset.from_tokens(folder / "tokens.npy"),
        "dataset-renamed": Dataset(folder / "lines").rename_columns({"input_ids": "ids"}),
        "dataset-joined-packs": Dataset([data.pack(16, separator=1), data.pack(32, separator=2)]),
        "dataset-dropped": data.pack(16, strategy="concat", drop_last=True, boundaries=True),
        "bookmarks": first_mix.report,
        "dataset-masked-in-part": Dataset(
            [folder / "lines", Dataset({"input_ids": [[5, 6]], "loss_mask": [[0, 1]]})]
        ),
    }


def further_streams(folder, tokenizer):
    lines = Stream(folder / "lines")
    read_mix = mix([lines, Stream(folder / "megatron")], [1, 2], size=300)
    list(read_mix)
    iterable = iterable_dataset()
    texts = Stream({"text": ["one two", "three"], "other": ["four", "five six"]})
    turns = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }} [SEP] {% endfor %}"
    under_way = advanced(Loader(Dataset(TABLE), batch_size=6, shuffle=True))
    of_version_1 = Loader(Dataset(TABLE), batch_size=3, group_by_length=True, rank=1, world_size=3)
    states = json.loads((FIXTURES / "loader-states-v1.json").read_text())
    of_version_1.load_state_dict(states["dataset-grouped-ranks"]["state"])
    return {
        "stream-mixed-read": read_mix,
        "stream-iterable": Stream(iterable, batch_size=4),
        "stream-tokenized": texts.tokenize(tokenizer, pair="other", max_length=5).pack(8),
        "stream-chat": Stream({"messages": [turns]}).tokenize_chat(
            tokenizer, chat_template=template
        ),
        "family": (lines, lines.shuffle(1, 8)),
        "loader-iterable": resumed(Loader(Stream(iterable, batch_size=4), batch_size=3)),
        "loader-under-way": under_way,
        "loader-old-state": of_version_1,
    }


COLLATED = {"input_ids": ROWS[:4], "labels": ROWS[:4]}
COLLATED_BY = {
    "collator-padding": {"input_ids": ROWS[:2], "label": [1, 0]},
    "collator-dpo": {"prompt_ids": ROWS[:2], "chosen_ids": ROWS[2:4], "rejected_ids": ROWS[4:6]},
    "collator-default": {"input_ids": [[5, 6], [7, 8]], "label": [1, 0]},
    "collator-choices": {"input_ids": [ROWS[:2], ROWS[2:4]], "label": [1, 0]},
}


def use(name, loaded):
    """What a user gets out of the object."""
    if name == "family":  # A stream's epoch reaches those that were derived from it.
        parent, derived = loaded
        parent.set_epoch(3)
        return use("stream", derived)
    if name == "bookmarks":
        sources = dict.fromkeys("ab", Dataset(TABLE))
        return list(mix(sources, {"a": 1, "b": 2}, size=100, after=loaded))
    if isinstance(loaded, Exception):
        return [isinstance(loaded, kind) for kind in (padwise.DataError, FileNotFoundError)]
    if isinstance(loaded, Collator):
        return plain([loaded(COLLATED_BY.get(name, COLLATED)) for _ in range(2)])
    if isinstance(loaded, Dataset):
        return [list(loaded), plain(Collator(nulls="pad")(loaded.__getitems__([1, 0])))]
    if isinstance(loaded, Stream):
        report = repr(getattr(loaded, "report", None))
        return [report, [dict(row) for row in loaded]]
    if isinstance(loaded, BatchSampler | Loader):
        return [loaded.state_dict()["epoch"], plain(list(loaded))]
    return plain(loaded) if isinstance(loaded, dict) else repr(loaded)


class Pickler(pickle.Pickler):
    """Leaves out the folder, the tokenizer and an `IterableDataset`. `Unpickler` puts them back."""

    def __init__(self, file, folder, tokenizer):
        super().__init__(file)
        self.folder, self.tokenizer = str(folder), tokenizer

    def persistent_id(self, value):
        if isinstance(value, str) and self.folder in value:
            return tuple(value.split(self.folder))
        if type(value).__name__ == "IterableDataset":
            return "iterable"
        # A tokenized stream holds a copy of the tokenizer.
        return "tokenizer" if type(value) is type(self.tokenizer) else None


class Unpickler(pickle.Unpickler):
    def __init__(self, file, folder, tokenizer):
        super().__init__(file)
        self.folder, self.tokenizer = str(folder), tokenizer

    def persistent_load(self, key):
        if isinstance(key, tuple):
            return self.folder.join(key)
        if key == "iterable":
            return iterable_dataset()
        return self.tokenizer if key == "tokenizer" else self.folder + key


def resumable_runs(folder, tokenizer):
    """A run over every kind of source and stage. `corrected` ones are compared by their rows."""
    data, lines = Dataset(TABLE), Stream(folder / "lines", batch_size=6)
    nested = Dataset({"input_ids": [[row] * (len(row) % 3 + 1) for row in ROWS]})
    classes = Dataset({"input_ids": ROWS, "labels": [[-100, *[1] * len(it[1:])] for it in ROWS]})
    pairs = {"anchor": [row[:2] for row in ROWS], "positive": ROWS}
    ids_of_packs = Dataset(data.pack(16).to_arrow(), columns=["input_ids"])
    iterable = iterable_dataset()
    cut = Collator(max_length=5, truncation=True, pad_to_multiple_of=2)
    fixed = Collator(padding="max_length", max_length=10)
    joined = Collator(padding_free=True)
    masking = Collator(tokenizer, objective=MaskedLM(0.5, seed=1))
    unseeded = Collator(tokenizer, objective=MaskedLM(0.5))
    rank = {"rank": 1, "world_size": 2, "even_batches": False}
    return {
        "sampler": BatchSampler(data.lengths(), batch_size=6, shuffle=True, drop_last=True),
        "sampler-grouped": BatchSampler(data.lengths(), batch_size=4, group_by_length=True),
        "dataset-truncated": Loader(data, cut, max_tokens=24, shuffle=True),
        "dataset-fixed-width": Loader(data, fixed, max_tokens=50, group_by_length=True),
        "dataset-padding-free": Loader(data, joined, max_tokens=24, shuffle=True),
        "dataset-grouped-ranks": Loader(
            data, batch_size=3, group_by_length=True, rank=1, world_size=3
        ),
        "dataset-masked": Loader(data, masking, batch_size=6, shuffle=True),
        "dataset-drawn-masks": Loader(data, unseeded, batch_size=6),
        "dataset-packed": Loader(data.pack(16, separator=1), batch_size=2, shuffle=True),
        "dataset-columns": Loader(
            classes, max_tokens=60, shuffle=True, length_columns=["input_ids", "labels"]
        ),
        "dataset-pairs": Loader(Dataset(pairs), max_tokens=24, shuffle=True),
        "stream-pairs": Loader(Stream(pairs), max_tokens=24),
        "corrected-ids-of-packs": Loader(ids_of_packs, batch_size=2, shuffle=True),
        "corrected-stream-ids-of-packs": Loader(Stream(ids_of_packs), batch_size=2, shuffle=True),
        "stream-shard": Loader(lines.shuffle(4).shard(2, 1), batch_size=3),
        "dataset-mixed": Loader(mix([data, data], [1, 2]), batch_size=6),
        "stream-mixed": Loader(mix([lines, Stream(folder / "megatron")], [1, 2]), batch_size=6),
        "corrected-nested": Loader(nested, max_tokens=30, shuffle=True),
        "corrected-classes": Loader(classes.pack(16, separator=102), batch_size=2, shuffle=True),
        "stream": Loader(lines, batch_size=5),
        "stream-rank": Loader(lines, batch_size=3, **rank),
        "stream-budget": Loader(lines, cut, max_tokens=24, shuffle=True),
        "stream-grouped": Loader(lines, max_tokens=30, group_by_length=True),
        "stream-masked": Loader(lines.shuffle(2, 16), masking, batch_size=6),
        "stream-best-fit": Loader(lines.pack(16, overflow="split", seed=4), batch_size=2),
        "stream-concat": Loader(lines.pack(8, strategy="concat").shuffle(3, 6), batch_size=3),
        "stream-saved": Loader(Stream([folder / "saved-v1-parquet"] * 4), batch_size=1),
        "stream-dataset": Loader(Stream(data, batch_size=4).shuffle(1, 8), batch_size=3, **rank),
        "stream-function": Loader(Stream(read_table, transform=drop_short_rows), batch_size=4),
        "stream-iterable": Loader(Stream(iterable, batch_size=4), batch_size=3, **rank),
        "corrected-stream-nested": Loader(Stream(nested), max_tokens=30),
        "corrected-stream-classes": Loader(Stream(classes).pack(16, separator=102), batch_size=2),
        **uneven_runs(folder),
    }


def uneven_runs(folder):
    """The runs whose order changed with version 3."""
    uneven = Stream(folder / "uneven", columns=["input_ids"], batch_size=5)
    groups = Stream([folder / "saved-v1-parquet"] * 4)
    split = iterable_dataset().shuffle(seed=0, buffer_size=13).skip(10)
    rank = {"rank": 1, "world_size": 2, "even_batches": False}
    return {
        "uneven-rank": Loader(uneven, batch_size=2, **rank),
        "uneven-shuffled": Loader(uneven, batch_size=2, shuffle=True, **rank),
        "uneven-budget": Loader(uneven, max_tokens=4, **rank),
        "uneven-packed": Loader(uneven.pack(4), batch_size=1, **rank),
        "uneven-shard": Loader(uneven.shard(3, 1), batch_size=2),
        "uneven-row-groups": Loader(groups, max_tokens=10, **rank),
        "uneven-dataset": Loader(Stream(TABLE, batch_size=6), max_tokens=10, **rank),
        "uneven-split": Loader(Stream(split), batch_size=3, shuffle=True),
        "uneven-long-part": Loader(Stream(folder / "sorted.csv"), batch_size=13_330, shuffle=True),
    }


def rest_of(name, run):
    return plain([it["input_ids"] if name.startswith("corrected") else it for it in run])


def write_pickles(target, folder, tokenizer):
    target.mkdir()
    expected = {}
    for name, value in pickled_objects(folder, tokenizer).items():
        with (target / f"{name}.pickle").open("w+b") as file:
            Pickler(file, folder, tokenizer).dump(value)
            file.seek(0)
            expected[name] = use(name, Unpickler(file, folder, tokenizer).load())
    write_json(target / "expected.json", expected)


def write_states(target, folder, tokenizer):
    stored = {}
    for name, run in resumable_runs(folder, tokenizer).items():
        state = advanced(run).state_dict()
        run.load_state_dict(state)
        stored[name] = {"state": state, "rest": rest_of(name, run)}
    write_json(target, stored)


def write_json(path, entries):
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    with path.open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def main(kind, target):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    with tempfile.TemporaryDirectory() as folder:
        write_sources(Path(folder))
        write = {"pickles": write_pickles, "states": write_states}[kind]
        write(Path(target), Path(folder), tokenizer)


if __name__ == "__main__":
    import stored_samples  # so that pickles name this module, and not __main__

    stored_samples.main(*sys.argv[1:])

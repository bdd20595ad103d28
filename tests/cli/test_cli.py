"""`padwise inspect` and `padwise pack`."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import padwise
from padwise._cli import prepare
from padwise._cli.main import main

LENGTHS = np.random.default_rng(0).lognormal(3, 0.8, 1000).astype(int).tolist()
TABLE = pa.table(
    {
        "text": ["words"] * len(LENGTHS),
        "input_ids": [list(range(row, row + size)) for row, size in enumerate(LENGTHS)],
    }
)
WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=300),
    "arrow": lambda table, path: pa.feather.write_feather(table, path, "uncompressed", None, 300),
    "feather": lambda table, path: pa.feather.write_feather(table, path, "lz4", None, 300),
    "jsonl": lambda table, path: Path(path).write_text(
        "\n".join(map(json.dumps, table.to_pylist()))
    ),
}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WRITERS["parquet"](TABLE, "rows.parquet")

    def run(command, status=0):
        try:
            assert main(command.split()) == status
        except SystemExit as exit:
            if exit.code != status:
                raise
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("kind", WRITERS)
def test_inspect_counts(run, kind):
    WRITERS[kind](TABLE, "rows.data")
    summary = json.loads(run("inspect rows.data --json").out)
    assert list(summary["columns"]) == ["text", "input_ids"]
    assert summary["columns"]["text"] == "string"
    assert (summary["column"], summary["rows"], summary["tokens"]) == (
        "input_ids",
        1000,
        sum(LENGTHS),
    )
    for percent, value in summary["percentiles"].items():
        assert value == sorted(LENGTHS)[max(int(percent) * 10 - 1, 0)]
    assert sum(each["rows"] for each in summary["histogram"]) == 1000
    for each in summary["histogram"]:
        assert each["rows"] == sum(each["from"] <= size <= each["to"] for size in LENGTHS)


def test_inspect_gives_the_padding_of_real_batches(run):
    summary = json.loads(run("inspect rows.parquet --json --length 100 --batch-size 16").out)
    assert summary["truncated_rows"] == sum(size > 100 for size in LENGTHS) > 0
    data = padwise.Dataset({"input_ids": [ids[:100] for ids in TABLE["input_ids"].to_pylist()]})

    def padding(grouped=False, **options):
        sampler = padwise.BatchSampler(
            data.lengths(), batch_size=16, shuffle=True, group_by_length=grouped
        )
        batches = [
            padwise.pad_batch(data, rows, return_tensors="np", **options) for rows in sampler
        ]
        return 1 - np.concatenate([batch["attention_mask"].ravel() for batch in batches]).mean()

    assert summary["padding"] == pytest.approx(
        {
            "fixed": padding(padding="max_length", max_length=100),
            "dynamic": padding(),
            "grouped": padding(grouped=True),
            "packed": 1 - data.pack(100).report.fill,
        }
    )


def test_inspect_as_text(run):
    out = run("inspect rows.parquet").out
    for expected in ("1,000 rows", f"{sum(LENGTHS):,} tokens", "median", "####", "length grouping"):
        assert expected in out


def test_inspect_reads_no_other_column(run):
    chunk = pq.read_metadata("rows.parquet").row_group(0).column(0)
    with open("rows.parquet", "r+b") as file:
        file.seek(chunk.data_page_offset)
        file.write(b"\xff" * 8)
    Path("odd.jsonl").write_text('{"input_ids": [1], "x": "a"}\n{"input_ids": [], "x": NaN}\n')
    summary = json.loads(run("inspect odd.jsonl rows.parquet --json").out)
    assert summary["tokens"] == sum(LENGTHS) + 1
    assert summary["columns"]["x"] == "unknown"


@pytest.mark.parametrize("ids", [[], [[], []]])
def test_inspect_with_no_tokens(run, ids):
    pq.write_table(pa.table({"input_ids": pa.array(ids, pa.list_(pa.int32()))}), "empty.parquet")
    assert "0 tokens" in run("inspect empty.parquet --plot empty.png").out


def test_inspect_shows_roles_and_targets(run):
    ids = [[1, 2, 3], [4]]
    columns = {"input_ids": ids, "word_ids": ids, "segment_ids": [[0], [0]], "text": ["a", "b"]}
    columns |= {"completion_mask": [[0, 1, 1], [1]], "labels": [[1, -100, 3], [-100]]}
    pq.write_table(pa.table(columns), "chat.parquet")
    summary = json.loads(run("inspect chat.parquet --json").out)
    roles = ["tokens", "per_token", "tokens", "objects", "per_token", "labels"]
    assert summary["roles"] == dict(zip(columns, roles, strict=True))
    assert (summary["guessed"], summary["target_share"]) == (["segment_ids"], 0.25)
    out = " ".join(run("inspect chat.parquet").out.split())
    assert "segment_ids tokens (guessed) list" in out
    assert "25.0% of the tokens are targets" in out

    pq.write_table(pa.table({"input_ids": ids, "labels": [[5], [6, 7, 8]]}), "translated.parquet")
    assert json.loads(run("inspect translated.parquet --json").out)["target_share"] == 0.5
    assert json.loads(run("inspect rows.parquet --json").out)["target_share"] is None
    pq.write_table(pa.table({"input_ids": ids, "labels": [[0, 1]] * 2}), "classes.parquet")
    assert json.loads(run("inspect classes.parquet --json").out)["target_share"] is None
    pq.write_table(pa.table({"input_features": [[[0.5]]] * 2, "labels": ids}), "speech.parquet")
    assert (
        json.loads(run("inspect speech.parquet --json").out)["roles"]["input_features"]
        == "features"
    )


def test_names_print_as_plain_text(run):
    name = "\x1b[2J\n\u202e$\\bad{$ [red]"
    pq.write_table(pa.table({name: [[1, 2]], "meta": [{name: 1}]}), "odd.parquet")
    out = run("inspect odd.parquet --plot odd.svg").out
    assert out.count("\\x1b[2J\\n\\u202e$\\bad{$ [red]") == 4
    assert out.replace("\n", "").isprintable()
    assert "[red]" in Path("odd.svg").read_text()
    assert json.loads(run("inspect odd.parquet --json").out)["column"] == name


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--overflow split --seed 3", {"overflow": "split", "seed": 3}),
        ("--overflow drop --no-boundaries", {"overflow": "drop", "boundaries": False}),
        (
            "--strategy concat --separator 7 --drop-last --boundaries",
            {"strategy": "concat", "separator": 7, "drop_last": True, "boundaries": True},
        ),
    ],
)
def test_pack_equals_the_library(run, kind, flags, options):
    WRITERS[kind](TABLE, "rows.data")
    out, err = run(f"pack rows.data out --length 64 {flags}")
    expected = padwise.Dataset(TABLE, columns=["input_ids"]).pack(64, **options)
    assert padwise.Dataset("out").to_arrow().to_pylist() == expected.to_arrow().to_pylist()
    assert f"tokens dropped {expected.report.tokens_dropped:,} fill" in " ".join(out.split())
    assert "100%" in err
    assert "padwise: warning: " in err
    assert "'text'" in err


def test_pack_takes_the_options_of_save(run):
    pack = "pack rows.parquet out --length 999 --columns input_ids --no-progress"
    assert run(f"{pack} --format parquet --num-shards 3").err == ""
    assert len(list(Path("out").glob("*.parquet"))) == 3
    assert "pass --overwrite to" in run(pack, status=1).err
    run(f"{pack} --overwrite --max-shard-size 20KB")
    assert len(list(Path("out").glob("*.arrow"))) > 10
    assert sorted(path.name for path in Path().iterdir()) == ["out", "rows.parquet"]


@pytest.mark.parametrize("kind", WRITERS)
def test_pack_holds_no_decoded_source_in_memory(run, tmp_path, kind):
    WRITERS[kind](TABLE, "rows.data")
    before = pa.total_allocated_bytes()
    data = prepare._mapped(padwise._files.find(["rows.data"]), None, tmp_path, progress=False)
    assert pa.total_allocated_bytes() - before < TABLE.nbytes / 10
    assert data.to_arrow().to_pylist() == TABLE.to_pylist()


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("pack rows.parquet out", 2, "--length"),
        ("inspect rows.parquet --batch-size 0", 2, "positive"),
        ("inspect absent", 1, "absent"),
        ("inspect rows.parquet --max-length 5", 1, "--max-length needs --tokenizer"),
        ('inspect rows.parquet --read-options {"sep":1}', 1, "no option 'sep'"),
        ("pack rows.parquet out --length 8 --separator end", 2, "nor eos"),
        ("inspect rows.parquet --column ids", 1, "no column 'ids'"),
        ("inspect rows.parquet --column text", 1, "'text'"),
        ("inspect rows.parquet --plot absent/a.png", 1, "absent/a.png"),
        ("inspect rows.parquet --plot a.xyz", 1, "xyz"),
        ("inspect splits", 1, "--split train"),
        ("inspect splits --split test", 1, "split=test/a.jsonl, line 2"),
        ("inspect splits --split train", 1, "tokeniz"),
        ("pack splits out --length 8 --split train", 1, "tokeniz"),
        ("pack rows.parquet out --length 8 --columns input_ids", 1, "--overflow"),
        ("pack rows.parquet out --length 8 --max-shard-size big", 1, "--max-shard-size"),
        ("pack rows.parquet splits --length 8 --overwrite", 1, "never overwritten"),
    ],
)
def test_an_error_is_one_line(run, command, status, message):
    for split, text in {"train": '{"text": "Hello"}', "test": '{"input_ids": [1]}\n{"inp'}.items():
        Path(f"splits/split={split}").mkdir(parents=True)
        Path(f"splits/split={split}/a.jsonl").write_text(text)
    out, err = run(command, status)
    assert out == ""
    assert err.startswith("padwise: error: ")
    assert err.count("\n") == 1
    assert message in err
    assert not Path("out").exists()


@pytest.mark.parametrize("command", ["inspect rows.parquet", "pack rows.parquet out --length 999"])
@pytest.mark.slow
def test_neither_command_imports_torch(run, command):
    python = [sys.executable, "-X", "importtime", "-m", "padwise"]
    result = subprocess.run([*python, *command.split()], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pyarrow" in imported
    assert not imported & {"torch", "datasets", "transformers", "matplotlib"}


def test_the_installed_command(run):
    script = Path(sys.executable).with_name("padwise")
    result = subprocess.run([script, "inspect", "absent"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1


def test_a_flag_cannot_be_shortened(run):
    run("pack rows.parquet out --length 999 --column input_ids", status=2)


def test_the_version(run):
    manifest = tomllib.loads((Path(__file__).parents[2] / "Cargo.toml").read_text())
    assert padwise.__version__ == manifest["workspace"]["package"]["version"]
    assert run("--version").out == f"padwise {padwise.__version__}\n"


@pytest.mark.parametrize("side", ["left", "right"])
def test_inspect_takes_no_stored_padding_for_tokens(run, side):
    plain = {"input_ids": [[5, 6, 7], [8]], "labels": [[-100, 6, 7], [8]]}
    pq.write_table(pa.table(plain), "plain.parquet")
    batch = padwise.pad_batch(plain, padding="max_length", max_length=8, padding_side=side)
    pq.write_table(
        pa.table({name: rows.tolist() for name, rows in batch.items()}), "padded.parquet"
    )
    expected = json.loads(run("inspect plain.parquet --length 8 --json").out)
    summary = json.loads(run("inspect padded.parquet --json").out)
    assert summary["stored_padding"] == summary["padding"]["fixed"] == 0.75
    for key in ("tokens", "target_share", "percentiles", "histogram", "padding"):
        assert summary[key] == expected[key]
    assert "stored with 75.0% padding" in run("inspect padded.parquet").out


def test_the_remedy_for_many_keys_works(run):
    rows = ({"input_ids": [1, 2], f"key{row}": 1} for row in range(1500))
    Path("keys.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "--columns" in run("inspect keys.jsonl", status=1).err
    assert "3,000 tokens" in run("inspect keys.jsonl --columns input_ids").out


@pytest.mark.parametrize("kind", WRITERS)
def test_inspect_shows_the_chosen_columns(run, kind):
    WRITERS[kind](TABLE, "rows.data")
    summary = json.loads(run("inspect rows.data --columns input_ids --json").out)
    assert list(summary["columns"]) == ["input_ids"]


@pytest.fixture
def words(run):
    """Saves a tokenizer with a token for each word, in the folder `words`."""
    import tokenizers
    import transformers

    vocabulary = {word: id for id, word in enumerate(["?", "a", "b", "END"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for turn in messages %}{{ turn.role }} {{ turn.content }} END {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="END", chat_template=template
    ).save_pretrained("words")


@pytest.mark.slow
def test_from_a_file_without_a_header_to_packs(run, words):
    Path("a.tsv").write_text("a b\t0\nb\t1\n")
    command = "tokenize a.tsv ids --tokenizer words --column column_0"
    offer = re.search(r"--read-options '(.*?)'", run(command, status=1).err)[1]
    run(f"{command} --read-options {offer.replace(' ', '')}")
    run("pack ids packs --length 9 --strategy concat --separator eos")
    assert padwise.Dataset("packs")[0]["input_ids"] == [1, 2, 3, 2, 3]
    assert "give the id" in run("pack rows.parquet out --length 999 --separator eos", status=1).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "flags", "tokens", "target_share"),
    [
        ({"text": "a b a"}, "", 3, None),
        ({"text": "a b a", "y": "b b"}, "--target y --max-target-length 1", 3, 0.25),
        (
            {"w": ["a b", "a"], "y": [0, 1]},
            "--column w --is-split-into-words --word-labels y",
            3,
            2 / 3,
        ),
        (
            {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
            "",
            6,
            1 / 3,
        ),
    ],
    ids=["text", "targets", "words", "chat"],
)
def test_inspect_tokenizes(run, words, row, flags, tokens, target_share):
    if "messages" in row:
        pytest.importorskip("transformers", "4.57")
    Path("a.jsonl").write_text(json.dumps(row))
    summary = json.loads(run(f"inspect a.jsonl --tokenizer words --json {flags}").out)
    assert summary["target_share"] == target_share
    assert summary["tokens"] == tokens
    run(f"tokenize a.jsonl ids --tokenizer words {flags} {'--chat' * ('messages' in row)}")
    saved = json.loads(run("inspect ids --json").out)
    assert saved | {"columns": None} == summary | {"columns": None}

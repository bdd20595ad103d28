"""`read_options`, and the errors about guesses, each of which names the key that settles it."""

import gzip
import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from file_samples import both_readers, parquet_bytes, write

import padwise
from padwise import DataError, Dataset, Loader, Stream, _files
from padwise._files.formats import lines, text
from remedies import read_options_in

ROWS = [{"review": "a dull film", "score": 0}, {"review": "café, at last", "score": 1}]
BODY = 'a dull film,0\n"café, at last",1\n'
CLEAN = "review,score\n" + BODY
NAMES = ["review", "score"]


def refused(read, path, key, **options):
    """Returns the options that the error offers, of which the first must hold `key`."""
    with pytest.raises(DataError) as caught:
        read.rows(path, **options)
    offers = read_options_in(caught.value)
    assert key in offers[0]
    return offers


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


@both_readers
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.dat", CLEAN, {"format": "csv"}),
        (
            "a.txt",
            CLEAN.replace(",s", "\ts").replace(",0", "\t0").replace(",1", "\t1"),
            {"format": "tsv"},
        ),
        ("a.txt", json.dumps(ROWS), {"format": "json"}),
        ("a.md", "\n".join(map(json.dumps, ROWS)), {"format": "jsonl"}),
        ("a.csv", parquet_bytes(pa.Table.from_pylist(ROWS)), {"format": "parquet"}),
        ("a.csv", "review^score\n^\na dull film^0\ncafé, at last^1", {"delimiter": "^"}),
        ("a.csv", "\ufeff\n" + BODY, {"column_names": NAMES}),
        ("a.csv", "a dull film;0\ncafé, at last;1\n", {"column_names": NAMES}),
        ("a.csv", "x,y\r\n" + BODY, {"column_names": NAMES, "skip_rows": 1}),
        ("a.csv", '\ufeff"An open quote\r\rMarch\r' + CLEAN, {"skip_rows": 3}),
        ("a.csv", CLEAN.encode("cp1252"), {"encoding": "windows-1252"}),
        ("a.csv", ("Títle\n" + CLEAN).encode("utf-16"), {"encoding": "utf-16", "skip_rows": 1}),
        ("a.csv.gz", gzip.compress(CLEAN.encode("utf-32")), {"encoding": "utf-32"}),
        ("a.csv", "\ufeff" + CLEAN, {"encoding": "UTF8", "delimiter": None}),
    ],
    ids=range(14),
)
def test_each_key_gives_the_rows_of_the_clean_file(read, tmp_path, name, content, options):
    assert read.rows(write(tmp_path / name, content), read_options=options) == ROWS


@both_readers
@pytest.mark.parametrize(
    "content",
    [
        "a dull film\t0\ngreat\t1\n",
        "a dull film\t0\n",
        "0.5\tgreat\n\t\n-1e-3\tdull\n",
        "dull\tNA\ngreat\t1\n",
        "dull\tneg\ngreat\tpos\nbad\tneg\n",
        "dull\tFALSE\ngreat\tTRUE\n",
        "2024-01-02\tdull\n2024-01-03\tgreat\n",
        "It rains.\tEs regnet.\nCome here!\tKomm her!\n",
        "0\t1\n1\t0\n",
        "x" * 140_000 + "\t0\ngreat\t1\n",
    ],
    ids=range(10),
)
def test_a_file_without_a_header_loses_no_row(read, tmp_path, content):
    path = write(tmp_path / "a.tsv", content)
    offer, *_ = refused(read, path, "column_names")
    expected = pd.read_csv(path, sep="\t", names=offer["column_names"]).dropna(how="all")
    assert read.rows(path, read_options=offer) == records(expected)


@both_readers
def test_a_header_that_looks_like_data_can_be_vouched_for(read, tmp_path):
    path = write(tmp_path / "a.csv", "town,2024\nUlm,7\n")
    _, offer = refused(read, path, "column_names")
    assert read.rows(path, read_options=offer) == [{"town": "Ulm", "2024": 7}]


@both_readers
@pytest.mark.parametrize(
    "content",
    [
        "kind,score\nquestion,NA\nanswer,3\nanswer,4\n",
        "kind,score\nquestion,unknown\nanswer,3\nanswer,4\n",
        "kind,size\ntext,unknown\nimage,3\ntext,4\n",
        "town,2020,2021\nUlm,1.5,2\n",
        "0,1\na dull film,0\ngreat,1\n",
        ",0,1\n0,5,6\n",
        "id,2020\n1,5\n",
        "Why did you buy it?,Would you again?\nIt was cheap.,I would not.\n",
        "a,b\nc,d\na,b\nc,e\n",
    ],
    ids=range(9),
)
def test_headers_that_need_no_key(read, tmp_path, content):
    path = write(tmp_path / "a.csv", content)
    assert read.rows(path) == records(pd.read_csv(path))


@both_readers
@pytest.mark.parametrize(
    "title",
    [
        "Export\n",
        "Document\n\n",
        "Export,\n,\n",
        "Export,\nof March,\n\n",
        "Export, of March, by Ann\n",
        "Export,March\n\n",
        "Export,2024-03-01\n",
        "# made by a script\n# on Monday\n",
    ],
)
def test_the_remedy_for_a_title_works(read, tmp_path, title):
    path = write(tmp_path / "a.csv", title + CLEAN)
    offer, *_ = refused(read, path, "skip_rows")
    assert read.rows(path, read_options=offer) == ROWS


@both_readers
def test_the_remedy_for_what_is_no_title_works(read, tmp_path):
    path = write(tmp_path / "a.csv", "review\nGood, mostly\nBad, alas\n")
    _, offer = refused(read, path, "skip_rows")
    assert read.rows(path, read_options=offer) == [
        {"review": "Good, mostly"},
        {"review": "Bad, alas"},
    ]


@both_readers
def test_stray_quotes_in_one_column(read, tmp_path):
    texts = ['"He left', "nobody knew", 'at all"', "last"]
    path = write(tmp_path / "a.tsv", "\n".join(["text", *texts]))
    plain, quoted = refused(read, path, "quoting")
    assert [row["text"] for row in read.rows(path, read_options=plain)] == texts
    assert read.rows(path, read_options=quoted) == records(pd.read_csv(path, sep="\t"))


@both_readers
@pytest.mark.parametrize(
    ("content", "key", "rows"),
    [
        ('"a,b\n"c,1\n', "quoting", [{'"a': '"c', "b": 1}]),
        ('a,b\n"c" d,1\n', "quoting", [{"a": '"c" d', "b": 1}]),
        ("a, net;b\n1,5;2\n", "delimiter", [{"a, net": 1.5, "b": 2}]),
        (CLEAN.encode("cp1252"), "encoding", ROWS),
        (CLEAN.encode("utf-16"), "encoding", ROWS),
        (CLEAN.encode("utf-16-be"), "encoding", ROWS),
        ('input_ids\n"[1, 2]"\n', "column_types", [{"input_ids": "[1, 2]"}]),
    ],
    ids=range(7),
)
def test_other_remedies_work(read, tmp_path, content, key, rows):
    path = write(tmp_path / "a.csv", content)
    offer, *_ = refused(read, path, key)
    assert read.rows(path, read_options=offer) == rows


@both_readers
@pytest.mark.parametrize(
    "missing", ["NaN", "nan", "NA", "n/a", "N/A", "#N/A", "<NA>", "NULL", "None"]
)
def test_missing_values_are_those_of_pandas(read, tmp_path, missing):
    path = write(
        tmp_path / "a.csv", f"n,x,ok\n1,0.5,TRUE\n{missing},{missing},{missing}\n3,2,FALSE"
    )
    assert read.rows(path) == records(pd.read_csv(path))
    assert Dataset(path).schema.types == [pa.int64(), pa.float64(), pa.bool_()]


@both_readers
@pytest.mark.parametrize("dialect", [{}, {"sep": ";", "decimal": ","}], ids=["points", "commas"])
def test_floats_as_pandas_writes_them(read, tmp_path, dialect):
    values = [1e-100, 1e15, -9e15, 1e16, 1.7e308, 5e-324, 0.1 + 0.2, np.inf, -np.inf, 0.0]
    pd.DataFrame({"x": values, "n": 1}).to_csv(tmp_path / "a.csv", index=False, **dialect)
    assert [row["x"] for row in read.rows(tmp_path / "a.csv")] == values


@pytest.mark.parametrize("cells", [["1", "12e999"], ["1", "3e-999"], ["NA", "NA"], ["NA", "DE"]])
def test_what_a_number_would_lose_stays_text(tmp_path, cells):
    path = write(tmp_path / "a.csv", "\n".join(["code", *cells]))
    assert Dataset(path)["code"].to_pylist() == cells


@both_readers
def test_column_types(read, tmp_path):
    path = write(tmp_path / "a.csv", "answer,text,day,n\n4.50,7,2024-01-02,007\nNA,8,,1\n")
    types = {"answer": pa.string(), "text": "int8", "day": pa.date32(), "n": pa.float32()}
    assert read.rows(path, read_options={"column_types": types}) == [
        {"answer": "4.50", "text": 7, "day": pd.Timestamp("2024-01-02").date(), "n": 7.0},
        {"answer": "NA", "text": 8, "day": None, "n": 1.0},
    ]
    with pytest.raises(DataError, match="no column 'Answer'"):
        read.rows(path, read_options={"column_types": {"Answer": "string"}})
    path = write(tmp_path / "b.csv", 'x,n\n2,1\n"1,500",1\n3,1\n')
    with pytest.raises(DataError, match="'x' holds '1,500', which is no double") as caught:
        read.rows(path, read_options={"column_types": {"x": "float64"}})
    [offer] = read_options_in(caught.value)
    assert [row["x"] for row in read.rows(path, read_options=offer)] == ["2", "1,500", "3"]


@both_readers
def test_shards_whose_guessed_types_differ(read, tmp_path):
    write(tmp_path / "a.csv", "answer\n4.50\n")
    write(tmp_path / "b.csv", "answer\nyes\n")
    with pytest.raises(DataError, match="column_types"):
        read.rows(tmp_path)
    rows = read.rows(tmp_path, read_options={"column_types": {"answer": "string"}})
    assert rows == [{"answer": "4.50"}, {"answer": "yes"}]


PROSE = "\n\nOne\r\nline more\r\n\r\nTwo é\n\n\nThree\n\n\n\n \n\nFour\n"


@pytest.mark.slow
@pytest.mark.parametrize("keep_linebreaks", [False, True])
@pytest.mark.parametrize("sample_by", ["line", "paragraph", "document"])
def test_text_is_sampled_as_in_datasets(tmp_path, monkeypatch, sample_by, keep_linebreaks):
    import datasets

    options = {"sample_by": sample_by, "keep_linebreaks": keep_linebreaks, "encoding": "utf-16"}
    path = write(tmp_path / "a.txt", PROSE.encode("utf-16"))
    expected = datasets.Dataset.from_text(str(path), cache_dir=tmp_path / "c", **options).to_list()
    for size in (1, 3, 2**20):
        monkeypatch.setattr(lines, "BLOCK_BYTES", size)
        assert list(Dataset(path, read_options=options)) == expected
        assert list(map(dict, Stream(path, read_options=options))) == expected


@pytest.mark.parametrize("options", [{"sample_by": "paragraph"}, {"encoding": "cp1252"}])
def test_shares_of_a_large_text_cut_no_row(tmp_path, monkeypatch, options):
    monkeypatch.setattr(text, "_SMALLEST_PART", 16)
    content = "".join(f"{row} é\nmore\n\n" for row in range(200))
    path = write(tmp_path / "a.txt", content.encode(options.get("encoding", "utf-8")))
    stream = Stream(path, read_options=options)
    shared = [row["text"] for rank in range(3) for row in stream.shard(3, rank)]
    assert sorted(shared) == sorted(Dataset(path, read_options=options)["text"].to_pylist())


@pytest.mark.parametrize("sample_by", ["paragraph", "document"])
def test_a_long_row_of_many_lines_is_refused(tmp_path, monkeypatch, sample_by):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 100)
    with pytest.raises(DataError, match=f"a {sample_by} that is longer"):
        Dataset(write(tmp_path / "a.txt", "line\n" * 21), read_options={"sample_by": sample_by})


@both_readers
@pytest.mark.parametrize("source", ["docs/*.md", "docs", "docs/a.md", "docs/c.md", "docs/*.html"])
def test_the_remedy_for_documents_works(read, tmp_path, source):
    pages = {"README.md": "About", "a.md": "[A link](x)\n\nText", "b.html": "<html>", "c.md": "# C"}
    for name, content in pages.items():
        write(tmp_path / "docs" / name, content)
    write(tmp_path / "docs/plot.png", b"\0")
    with pytest.raises(DataError) as caught:
        read.rows(tmp_path / source)
    offer = read_options_in(caught.value)[-1]
    assert offer == {"format": "text", "sample_by": "document"}
    names = [path.name for path in tmp_path.glob(source)] if "." in source else list(pages)[1:]
    rows = read.rows(tmp_path / source, read_options=offer)
    assert rows == [{"text": pages[name]} for name in sorted(names)]


@both_readers
def test_text_that_is_json_too(read, tmp_path):
    path = write(tmp_path / "a.txt", '{"x": 1}\n')
    for options in ({"format": "text"}, {"sample_by": "line"}):
        assert read.rows(path, read_options=options) == [{"text": '{"x": 1}'}]
    path = write(tmp_path / "a.log", "[note] hello\n")
    [offer] = refused(read, path, "format")
    assert read.rows(path, read_options=offer) == [{"text": "[note] hello"}]
    path = write(tmp_path / "a.json", '{"x":{"0":1}}')
    [offer] = refused(read, path, "format")
    assert read.rows(path, read_options=offer) == [{"x": {"0": 1}}]


@both_readers
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sep": ";"}, "no option 'sep'.*delimiter"),
        ({"format": "xlsx"}, "format must be one of"),
        ({"format": "parquet"}, 'does not have the format "parquet"'),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"column_names": "text"}, "a list"),
        ({"column_names": ["a", "a"]}, "'a' twice"),
        ({"column_names": ["a", "b", "c"]}, "has 2 fields, but column_names has 3"),
        ({"skip_rows": -1}, "at least 0"),
        ({"skip_rows": 9}, "skip_rows=9 is too many"),
        ({"quoting": 3}, "True or False"),
        ({"column_types": {"score": int}}, "pyarrow type"),
        ({"column_types": {"score": pa.list_(pa.int8())}}, "single values"),
        ({"encoding": "hex"}, "name an encoding"),
        ({"encoding": "ascii"}, "is not ascii text"),
        ({"sample_by": "paragraph"}, 'does not apply.*"format": "text"'),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(read, tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read.rows(write(tmp_path / "a.csv", CLEAN), read_options=options)


def test_options_enter_caches_pickles_and_states(tmp_path):
    path = write(tmp_path / "a.csv", "x,y\n4.50,1\n2,2\n")
    choices = [{}, {"column_types": {"x": pa.string()}}, {"column_names": ["a", "b"]}]
    for options in choices:
        expected = list(Dataset(path, read_options=options))
        assert list(Dataset(path, read_options=options, cache_dir=tmp_path / "cache")) == expected
        for kind in (Dataset, Stream):
            copy = pickle.loads(pickle.dumps(kind(path, read_options=options)))
            assert list(map(dict, copy)) == expected

    def loader(options):
        return Loader(Stream(path, read_options=options), list, batch_size=1)

    state = loader({}).state_dict()
    loader({"skip_rows": 0, "quoting": True}).load_state_dict(state)
    with pytest.raises(ValueError, match="other data or options"):
        loader(choices[1]).load_state_dict(state)


def test_a_file_from_an_older_pickle_keeps_its_rows(tmp_path):
    (file,) = _files.find([write(tmp_path / "a.tsv", "dull\t0\ngreat\t1\nodd\tNA\n")])
    [batch] = _files.read(replace(file, strict_csv=False), None)
    assert batch.to_pydict() == {"dull": ["great", "odd"], "0": ["1", "NA"]}
    assert _files.stamp(file) != _files.stamp(replace(file, strict_csv=False))


@pytest.mark.parametrize("source", ["", "*.ds", "00000_unshuffled.ds"])
@pytest.mark.parametrize(
    ("dtype", "end"), [("uint16", [50256]), ("uint32", [70000]), ("uint16", [])]
)
def test_the_call_for_datatrove_works(tmp_path, source, dtype, end):
    documents = [[ord("{"), 6, *end], [7, *end]]
    ids = np.concatenate(documents).astype(dtype)
    ids.tofile(tmp_path / "00000_unshuffled.ds")
    np.cumsum(list(map(len, documents)), dtype="u8").tofile(tmp_path / "00000_unshuffled.ds.index")
    write(tmp_path / "00000_unshuffled.ds.metadata", f"gpt2|{ids.itemsize}\n{len(ids)}\n")
    with pytest.raises(DataError, match="datatrove") as caught:
        Dataset(tmp_path / source)
    data = eval(str(caught.value).partition("open them with ")[2], {"padwise": padwise})
    assert data["input_ids"].to_pylist() == (documents if end else [ids.tolist()])

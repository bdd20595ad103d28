"""CSV, TSV and plain text, as people and spreadsheets save them."""

import csv
import gzip
import io
import random
from dataclasses import replace

import pytest
from file_samples import both_readers, write

from padwise import DataError, Dataset, _files
from padwise._files.formats import lines as lines_module

pytestmark = both_readers

ROWS = [
    {"text": "007", "label": 1, "score": 0.5, "code": "01", "ok": True},
    {"text": "NA", "label": 0, "score": None, "code": "NA", "ok": False},
    {
        "text": 'She said "no, never";\r\nthen\tleft.',
        "label": -1,
        "score": 2.0,
        "code": "",
        "ok": None,
    },
    {"text": " naïve 文 | 🙂 ", "label": 12, "score": 1e-05, "code": "12", "ok": True},
]


def as_csv(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


SAVED = {
    "plain": as_csv(),
    "semicolons": as_csv(delimiter=";"),
    "decimal commas": as_csv(delimiter=";").replace("0.5", "0,5").replace("2.0", "2,0"),
    "tabs": as_csv(delimiter="\t"),
    "bars": as_csv(delimiter="|"),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "old Mac": as_csv(lineterminator="\r\n").replace("e\r\n", "e\r").replace("ok\r\n", "ok\r"),
    "a byte-order mark": "\ufeff" + as_csv(),
    "no last line break": as_csv().rstrip(),
    "empty rows": ",,,,\n\n" + as_csv(lineterminator="\r\n,,,,\r\n\r\n") + " \n,,\n",
    "quoted empty rows": '"","","","",""\r\n' + as_csv(quoting=csv.QUOTE_ALL),
    "empty columns": as_csv(lineterminator=",,\r\n"),
    "a line for Excel": "sep=;\r\n" + as_csv(delimiter=";"),
    "spaces in the header": as_csv().replace("text,label", "text, label "),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_however_it_is_saved(read, tmp_path, how):
    assert read.rows(write(tmp_path / "a.csv", SAVED[how])) == ROWS


@pytest.mark.parametrize("name", ["A.CSV", "a.tsv", "a.csv.gz"])
def test_names_and_columns(read, tmp_path, name):
    content = as_csv().encode()
    write(tmp_path / name, gzip.compress(content) if name.endswith("gz") else content)
    assert read.rows(tmp_path) == ROWS
    assert list(read.rows(tmp_path, columns=["ok", "text"])[0].items()) == [
        ("ok", True),
        ("text", "007"),
    ]
    with pytest.raises(DataError, match="no column 'body'"):
        read.rows(tmp_path, columns=["body"])


@pytest.mark.parametrize("seed", range(20))
def test_csv_means_what_python_reads(read, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(lines_module, "BLOCK_BYTES", rng.randint(1, 60))
    names = ["text", "prompt", "question"][: rng.randint(1, 3)]
    rows = [
        {name: "".join(rng.choices('ab é,;\t|"\r\n', k=rng.randint(1, 8))) for name in names}
        for _ in range(30)
    ]
    content = as_csv(rows, delimiter=rng.choice(",;\t|"))
    assert read.rows(write(tmp_path / "a.csv", content)) == rows


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1"] * 400_000 + ["007"], None),
        (["1", "12345678901234567890"], None),
        (["1", "NaN"], [1, None]),
        (["2024-01-02", "2024-01-03"], None),
        (["1,2", "3"], None),
        (["1", "2.5", " 3"], [1.0, 2.5, 3.0]),
        (["TRUE", "false"], [True, False]),
    ],
    ids=range(7),
)
def test_a_column_is_text_unless_all_of_it_is_something_else(read, tmp_path, cells, values):
    path = write(tmp_path / "a.tsv", "x\ttext\n" + "".join(f"{cell}\t1\n" for cell in cells))
    rows = read.rows(path)
    assert [row["x"] for row in rows] == (values or cells)
    assert rows[0]["text"] == "1"


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.csv", "text\nOne, two\nThree, four\n", [{"text": "One, two"}, {"text": "Three, four"}]),
        ("a.csv", ",text\n0,a\n", [{"Unnamed: 0": 0, "text": "a"}]),
        ("a.csv", "PAR1,PAR2\na,b\n", [{"PAR1": "a", "PAR2": "b"}]),
        ("a.csv", 'text,tags\na,"[1, 2]"\n', [{"text": "a", "tags": "[1, 2]"}]),
        ("a.csv", "text,label\n", []),
        (
            "a.tsv",
            'text\tx\n"Hi" I said\ta\n"5\tb\n',
            [{"text": '"Hi" I said', "x": "a"}, {"text": '"5', "x": "b"}],
        ),
        ("a.tsv", 'x\ttext\n0\t"Good" film', [{"x": 0, "text": '"Good" film'}]),
        ("a.csv", "sep=;\ntext;a, b\nc;1,5\n", [{"text": "c", "a, b": 1.5}]),
        ("a.csv", "sep=:\ntext:x\na,b:1\n", [{"text": "a,b", "x": 1}]),
        ("a.csv", 'text;"a, b"\nc;1,5\n', [{"text": "c", "a, b": 1.5}]),
        ("a.csv", "text\ta, b\nc\td, e\n", [{"text": "c", "a, b": "d, e"}]),
        ("a.csv", "text,x,\na,b,note\n", [{"text": "a", "x": "b", "Unnamed: 2": "note"}]),
        ("a.csv", "say,x\na,NA\nb,1\n", [{"say": "a", "x": None}, {"say": "b", "x": 1}]),
        (
            "a.csv",
            "say\n" + "a\n" * 40 + "b|c\n" * 2,
            [{"say": "a"}] * 40 + [{"say": "b|c"}] * 2,
        ),
        ("a.txt", "[1] A note\n{\n", [{"text": "[1] A note"}, {"text": "{"}]),
        ("a.txt", "{not JSON}\n", [{"text": "{not JSON}"}]),
        ("a.txt", '{"x": 1}\n', [{"x": 1}]),
    ],
)
def test_less_usual_files(read, tmp_path, name, content, rows):
    assert read.rows(write(tmp_path / name, content)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "My export\n\n" + as_csv(), "line 1: seems to be a title"),
        ("a.csv", "My export,,,,\n,,,,\n" + as_csv(), "line 1: seems to be a title"),
        ("a.csv", ",My export,,,\n" + as_csv(), "line 1: seems to be a title"),
        ("a.csv", "My export,2024-01-01,,,\n" + as_csv(), "line 1: seems to be a title"),
        ("a.csv", ",,\n,Export,\n,,\n,say,x\n,a,b\n", "line 2: seems to be a title"),
        ("a.csv", ",Export\nid,say\n1,a\n", "line 1: seems to be a title"),
        ("a.csv", "Export,March\ntext,x\na,1\n", "line 1: seems to be a title"),
        ("a.csv", "a, net;b, gross\n1,5;2,5\n", "line 1: may be separated by ',' or by ';'"),
        ("a.tsv", 'x\ttext\n1\t"Good\n0\tbad\n1\t15"\n', "3 rows if its quotes are plain text"),
        ("a.csv", "Question,,2024\nid,text,x\n1,a,0\n", "line 1: seems to be a title"),
        ("a.csv", "Export, March\n" + as_csv(), "line 2: has 5 fields.*title"),
        ("a.csv", "text,x\na,1\n\nb, c,2\n", "line 4: has 3 fields.*quotes"),
        ("a.csv", 'text,x\na,1\n"b,2\nc,3\n', "line 3: has a quote that is not closed"),
        ("a.csv", 'x,text\n1,a\n2,"b\n3,c\n4,"d"\n', "line 3: has a quote"),
        ("a.tsv", 'x\ttext\n1\t"a"\n2\t"b', "line 3: .*cut off"),
        ("a.csv", "text,text\na,b\n", "several columns named 'text'"),
        ("a.csv", "text\na\ncafé\n".encode("cp1252"), "line 3: is not UTF-8"),
        ("a.csv", as_csv().encode("utf-16"), "line 1: is not UTF-8"),
        ("a.csv", as_csv().encode("utf-16-le"), "line 1: is not UTF-8"),
        ("a.csv", "tokens,name\n[1 2 3],a\n", "a list is only a string"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", b"PK\x03\x04\x14\x00", "zip"),
        ("a.txt", b"line\n" * 500_000 + "café\n".encode("cp1252"), "line 500001: is not UTF-8"),
        ("a.txt", "plain\n".encode("utf-16-be"), "line 1: is not UTF-8"),
    ],
    ids=range(24),
)
def test_a_message_names_the_cause(read, tmp_path, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read.rows(write(tmp_path / name, content))


LINES = 'one\n\n  "two", 007\t\r\nthree\rfour\u2028\x0c文\n\n\nlast'


@pytest.mark.parametrize("content", [LINES, LINES + "\n", LINES + "\r\n\r\n", "\n"])
def test_lines_are_those_of_datasets(read, tmp_path, content):
    import datasets

    path = write(tmp_path / "a.txt", content)
    expected = datasets.Dataset.from_text(str(path), cache_dir=str(tmp_path / "cache")).to_list()
    assert read.rows(path) == read.rows(write(tmp_path / "b.TXT", "\ufeff" + content)) == expected


@pytest.mark.parametrize("block_bytes", [1, 3, 2**20])
def test_text_cut_at_every_byte(read, tmp_path, monkeypatch, block_bytes):
    path = write(tmp_path / "a.txt", "\ufeff" + LINES)
    expected = Dataset(path).to_arrow().to_pylist()
    monkeypatch.setattr(lines_module, "BLOCK_BYTES", block_bytes)
    assert read.rows(path) == expected
    (file,) = _files.find([path])
    for step in range(1, file.size + 1):
        spans = (range(at, min(at + step, file.size)) for at in range(0, file.size, step))
        parts = (replace(_files.Part(file, step, format="text"), span=span) for span in spans)
        batches = (batch for part in parts for batch in _files.read_part(part, None))
        assert [row for batch in batches for row in batch.to_pylist()] == expected


def test_in_a_folder_they_count_only_if_nothing_else_does(read, tmp_path):
    write(tmp_path / "a.txt", "one\n")
    write(tmp_path / "README.txt", "About\n")
    assert read.rows(tmp_path) == [{"text": "one"}]
    write(tmp_path / "b.jsonl", '{"text": "two"}\n')
    with pytest.raises(DataError, match="b.jsonl and .*a.txt"):
        read.rows(tmp_path)


@pytest.mark.parametrize("lines", [15, 16, 5000])
def test_a_text_file_of_blank_lines_keeps_them(read, tmp_path, lines):
    assert read.rows(write(tmp_path / "blank.txt", "\n" * lines)) == [{"text": ""}] * lines

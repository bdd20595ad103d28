"""What real web servers do: signatures, throttles, silence, proxies, new versions and indexes."""

import base64
import email.utils
import itertools
import pickle
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from file_samples import ROWS, arrow_bytes, json_lines, parquet_bytes, write

import padwise
from loading_samples import run_python
from padwise import DataError, _files
from padwise._files.storage import filesystems, retry
from web_server import etag, in_worker, rows_at

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SIGNED = "/a%2Db.parquet?Credential=me%2F2026%2fs3&Signature=a%2B%7E%3D|/b/"


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("start", [SIGNED, "/moved"])
def test_a_signed_url_is_sent_byte_for_byte(server, tmp_path, start, ranges):
    write(tmp_path / "a-b.parquet", ROWS)
    answers = {SIGNED: None, "/moved": (302, {"Location": SIGNED})}
    server.ranges, server.refuse = ranges, lambda request: answers.get(request.path, 403)
    assert rows_at(server.url + start) == ROWS


@pytest.mark.parametrize("name", ["a b.jsonl", "é.jsonl", "100%.jsonl", "a[1].jsonl"])
def test_what_a_request_cannot_hold_is_escaped(server, tmp_path, name):
    write(tmp_path / name, json_lines())
    assert rows_at(f"{server.url}/{name}?q=a é") == ROWS


def test_a_folder_passes_its_signature_on(server, tmp_path):
    padwise.Dataset(pa.Table.from_pylist(ROWS)).save(tmp_path / "saved", num_shards=2)
    server.refuse = lambda request: not request.path.endswith("?sig=a%2Fb") and 403
    for source in ("saved", "saved/", "saved/*.arrow", "saved/data-0000?-of-00002.arrow"):
        assert rows_at(f"{server.url}/{source}?sig=a%2Fb") == ROWS


def test_a_question_mark_is_a_wildcard_or_starts_a_query(server, tmp_path):
    write(tmp_path / "part-1.parquet", ROWS)
    write(tmp_path / "a.csv", "text\nword\n")
    write(tmp_path / "download", "text\nword\n")
    for name in ("d/1.parquet", "d/10.parquet", "e/shard/z.parquet", "e/shard1/a.parquet"):
        write(tmp_path / name, ROWS[: len(name)])
    assert rows_at(f"{server.url}/part-?.parquet") == ROWS
    assert rows_at(f"{server.url}/d/?.parquet") == ROWS[: len("d/1.parquet")]
    assert rows_at(f"{server.url}/e/shard?/a.parquet") == ROWS[: len("e/shard1/a.parquet")]
    for name in ("d/?.jsonl", "absent?SECRET", "d/*.parquet?SECRET", "absent?a/b=SECRET"):
        with pytest.raises(FileNotFoundError) as caught:
            rows_at(f"{server.url}/{name}")
        assert "SECRET" not in str(caught.value)
    for name in ("a.csv?sig=a/b", "download?file=a.csv"):
        assert rows_at(f"{server.url}/{name}") == [{"text": "word"}]


class Clock(threading.Event):
    """Passes the time that it is asked to wait for at once."""

    now = 0

    def wait(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(
    ("status", "header", "lasts"),
    [(429, "10", 10), (503, "600", 600), (429, "a date", 100), (429, None, 60), (429, "soon", 60)],
)
def test_a_throttle_is_waited_out(server, tmp_path, monkeypatch, caplog, status, header, lasts):
    write(tmp_path / "a.parquet", ROWS)
    part = _files.Part.whole(*_files.find([f"{server.url}/a.parquet"]))
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.2)
    if header == "a date":
        header = email.utils.formatdate(time.time() + 200, usegmt=True)
    clock, headers = Clock(), {"Retry-After": header} if header else {}
    server.refuse = lambda request: clock.now < lasts and (status, headers)
    batches = _files.read_part(part, None, cancelled=clock)
    assert pa.Table.from_batches(batches).to_pylist() == ROWS
    assert len(caplog.messages) == (5 if lasts == 60 else 1)
    assert all("a.parquet failed" in it and str(status) in it for it in caplog.messages)


def test_a_dataset_retries_too(server, tmp_path):
    write(tmp_path / "a.parquet", ROWS)
    server.refuse = lambda request: server.requests % 3 and (429, {"Retry-After": 0})
    assert list(padwise.Dataset(f"{server.url}/a.parquet")) == ROWS


def test_a_wait_of_a_day_is_reported(server):
    server.refuse = lambda request: (429, {"Retry-After": 86400})
    with pytest.raises(OSError, match="a.parquet in 1 attempt.*asks to wait 86,400 s"):
        rows_at(f"{server.url}/a.parquet", retries=5)


def test_a_silent_server_times_out(server, monkeypatch, caplog):
    monkeypatch.setattr(filesystems, "_TIMEOUT", 0.05)
    done = threading.Event()
    server.refuse = lambda request: done.wait(60) and 500
    try:
        with pytest.raises(OSError, match="a.parquet in 2 attempt.*Timeout"):
            rows_at(f"{server.url}/a.parquet", retries=1)
    finally:
        done.set()
    assert "retry 1 of 1" in caplog.text


def test_a_download_may_take_longer_than_the_timeout(server, tmp_path, monkeypatch):
    def trickle(body, target):
        for piece in np.array_split(np.frombuffer(body, np.uint8), 25):
            target.write(piece.tobytes())
            time.sleep(0.1)

    write(tmp_path / "a.parquet", ROWS)
    monkeypatch.setattr(filesystems, "_TIMEOUT", 2)
    server.ranges = False
    (file,) = _files.find([f"{server.url}/a.parquet"])
    server.send = trickle
    assert (
        pa.Table.from_batches(_files.read_part(_files.Part.whole(file), None)).to_pylist() == ROWS
    )
    assert filesystems.locate(server.url, {})[0].client_kwargs["timeout"].total is None


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer token"}])
def test_the_proxy_of_the_environment_is_used(server, tmp_path, monkeypatch, headers):
    write(tmp_path / "a.parquet", ROWS)
    monkeypatch.setenv("NETRC", str(write(tmp_path / ".netrc", "default login me password mine")))
    for name in ("http_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", server.url)
    url, options = f"{server.url}/a.parquet", {"headers": headers}
    assert rows_at(url, storage_options=options) == ROWS
    assert set(server.targets) == {url}

    server.targets.clear()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert rows_at(url, storage_options=options) == ROWS
    assert set(server.targets) == {"/a.parquet"}


def constant(value, rows=400_000):
    ids = pa.FixedSizeListArray.from_arrays(np.full(4 * rows, value), 4).cast(pa.list_(pa.int64()))
    return pa.table({"input_ids": ids})


def write_constant(path, value):
    if path.suffix == ".jsonl":
        return write(path, f'{{"input_ids": [{value}, {value}]}}\n' * 600_000)
    if path.suffix == ".arrow":
        return write(path, arrow_bytes(constant(value), chunk=10_000))
    plain = {"compression": "none", "use_dictionary": False}
    return pq.write_table(constant(value), path, row_group_size=20_000, **plain)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".jsonl"])
@pytest.mark.parametrize("validator", ["ETag", "weak ETag", "Last-Modified"])
def test_a_file_replaced_in_mid_read_gives_no_new_row(server, tmp_path, suffix, validator):
    def validators(path):
        if validator == "Last-Modified":
            return {validator: email.utils.formatdate(value, usegmt=True)}
        return {"ETag": f'{"W/" * (validator != "ETag")}"{value}"'}

    path, value, seen = tmp_path / f"a{suffix}", 1, set()
    write_constant(path, value)
    server.validators = validators
    (file,) = _files.find([f"{server.url}/{path.name}"])
    parts = _files.parts(file, None)
    batches = itertools.chain.from_iterable(_files.read_part(it, None) for it in parts)
    next(batches)
    write_constant(path, value := 2)
    assert path.stat().st_size == file.size
    with pytest.raises(OSError, match=f"a{suffix} was replaced"):
        seen.update(it for batch in batches for it in batch[0].flatten().unique().to_pylist())
    assert seen <= {1}
    assert next(iter(padwise.Stream(file.name)))["input_ids"][0] == 2


def test_a_file_without_ranges_that_is_replaced_between_epochs(server, tmp_path):
    write(tmp_path / "a.txt", "old")
    server.ranges, server.validators = False, etag
    stream = padwise.Stream(f"{server.url}/a.txt")
    assert list(stream) == [{"text": "old"}]
    write(tmp_path / "a.txt", "new")
    with pytest.raises(OSError, match="was replaced"):
        list(pickle.loads(pickle.dumps(stream)))


@pytest.fixture(scope="module")
def large_table():
    rng, rows = np.random.default_rng(0), 92_000
    offsets = np.arange(rows + 1, dtype=np.int32) * 64
    columns = {
        name: pa.ListArray.from_arrays(offsets, rng.integers(0, 2**31, rows * 64, np.int32))
        for name in ("input_ids", "labels")
    }
    return pa.table({**columns, "row": np.arange(rows)})


@pytest.mark.parametrize("group_rows", [1000, 11_000, 92_000])
def test_46_mib_of_parquet_take_few_requests(server, tmp_path, large_table, group_rows):
    path, url = tmp_path / "a.parquet", f"{server.url}/a.parquet"
    pq.write_table(large_table, path, row_group_size=group_rows, use_dictionary=False)
    size, parts = path.stat().st_size, len(_files.parts(*_files.find([path]), None))
    assert size > 45 * 2**20

    def cost(read, expected=large_table):
        server.requests = server.sent = 0
        table = pa.Table.from_batches(read())
        assert table.equals(expected) or table.equals(expected.take(table["row"]))
        assert len(table["row"].unique()) == len(expected)
        return server.requests, server.sent

    for read in (
        lambda: padwise.Dataset(url).to_arrow().to_batches(),
        lambda: padwise.Stream(url).batches(),
    ):
        requests, sent = cost(read)
        assert requests <= 24
        assert sent < 1.02 * size
    requests, sent = cost(lambda: padwise.Stream(url).shuffle(0, 100_000).batches())
    assert requests <= max(30, parts + 6)
    assert sent < 1.3 * size
    chosen = ["labels", "row"]
    _, sent = cost(
        lambda: padwise.Stream(url, columns=chosen).batches(), large_table.select(chosen)
    )
    assert sent < 0.6 * size


@pytest.mark.parametrize("fault", [403, 404, 500, "drop", "damage", "redirect", "refused", "glob"])
def test_no_secret_is_printed(server, tmp_path, caplog, fault):
    password, signature = "".join(["hun", "ter2"]), "".join(["c2ln", "bmVk"])
    write(tmp_path / "a.parquet", parquet_bytes()[: -1 if fault == "damage" else None])
    host = server.url.removeprefix("http://")
    url = f"http://me:{password}@{host}/a.parquet?Signature={signature}"
    if fault == "redirect":
        moved = 302, {"Location": f"/b?Signature={signature}"}
        url = f"{server.url}/a.parquet"
        server.refuse = lambda request: moved if request.path == "/a.parquet" else 500
    elif fault == "glob":
        url = url.replace("a.parquet", "b*/a.parquet")
    elif fault == "refused":
        server.shutdown()
        server.server_close()
    elif fault == "drop":
        server.drop = lambda: True
    elif fault != "damage":
        server.refuse = lambda request: fault
    with pytest.raises((OSError, DataError), match=f"{host}/.*a.parquet") as caught:
        list(padwise.Stream(url, retries=1))
    printed = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert password not in printed
    assert signature not in printed


def test_a_password_reaches_every_file_and_no_state(server, tmp_path):
    write(tmp_path / "folder/a.parquet", ROWS)
    expected = "Basic " + base64.b64encode(b"me:p@ss").decode()
    server.refuse = lambda request: request.headers["Authorization"] != expected and 401
    url = server.url.replace("://", "://me:p%40ss@") + "/folder"
    stream = in_worker(padwise.Stream(url))
    assert list(stream) == ROWS
    state = padwise.Loader(stream, batch_size=1).state_dict()
    assert "p%40ss" not in f"{_files.find([url])} {stream} {state}"
    with pytest.raises(ValueError, match="local folder, not 'http://127"):
        stream.save(url)


def index_page(tmp_path, *links):
    write(tmp_path / "data/a=1.parquet", ROWS[:20])
    write(tmp_path / "data/b.parquet", ROWS[20:])
    write(tmp_path / "data/index.html", "".join(f"<a {link}>link</a>" for link in links))


def test_an_index_page_gives_only_the_files_of_its_folder(server, tmp_path):
    others = ["mailto:me", "javascript:up", "#top", "?C=N;O=D", "?sort=size&amp;offset=0", "../"]
    others += ["/about", "../other/c.parquet", "ftp://127.0.0.1/data/c", "http://[bad", "."]
    files = ["./a%3D1.parquet", "a=1.parquet#top", f"{server.url}/data/b.parquet?download=1"]
    index_page(tmp_path, *(f'href="{it}"' for it in others + files))
    assert rows_at(f"{server.url}/data") == ROWS
    assert all(target.startswith("/data") or target == "/" for target in server.targets)


@pytest.mark.parametrize(
    "link",
    [
        'href="?Page=2"',
        "href=/data?offset=50",
        'rel="next" href="more.html"',
        "href=page/2/",
        "href=?x=2>Next</a><a",
        "href=sub/c.parquet",
        "href=sub/c.csv",
        "href=?x=2><span>Next</span> &gt;</a><a",
        "href=index-b.html>2</a><a",
        "href=/list?x=2>&raquo;</a><a",
    ],
)
@pytest.mark.parametrize("source", ["data", "data/**/*.parquet"])
def test_an_index_of_several_pages_is_refused(server, tmp_path, link, source):
    index_page(tmp_path, "href=b.parquet", link)
    with pytest.raises(DataError, match="several pages.*as a list"):
        rows_at(f"{server.url}/{source}")


@pytest.mark.parametrize(
    "link", ['</data/?c=x>; rel="next"', '<a>; rel=prev, <b>; rel="Next last"']
)
def test_a_link_header_shows_more_pages(server, tmp_path, link):
    index_page(tmp_path)
    page = 200, {"Content-Type": "text/html", "Link": link}, b"<a href=b.parquet>b</a>"
    server.refuse = lambda request: request.path == "/data/" and page
    with pytest.raises(DataError, match="several pages.*as a list"):
        rows_at(f"{server.url}/data")


@pytest.mark.parametrize(
    "link", ["href=?page=1>1</a><a", "href=docs/help.html", "href=b.parquet>2</a> 1234 <a"]
)
def test_an_index_of_one_page_is_read(server, tmp_path, link):
    index_page(tmp_path, "href=b.parquet", link)
    write(tmp_path / "index.html", "<a href=?page=2>Next</a>")
    assert rows_at(f"{server.url}/data") == ROWS[20:]


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.parametrize(
    "source", ["a", "a/", "a/*.parquet", "a/b.parquet/", "a?sig=x", "a/?sig=x"]
)
def test_a_folder_that_is_served_only_with_its_slash(server, tmp_path, status, source):
    write(tmp_path / "a/b.parquet/c.parquet", ROWS)
    folders = ("/a", "/a/b.parquet")
    server.refuse = lambda request: request.path.partition("?")[0] in folders and status
    assert rows_at(f"{server.url}/{source}") == ROWS


@pytest.mark.parametrize(
    ("folder", "link", "sent"),
    [
        ("key=1", "monkey=12", "key=1&monkey=12"),
        ("a=1&b=2", "b=2&c=3", "a=1&b=2&c=3"),
        ("sig=a", "x=1&sig=a", "x=1&sig=a"),
        ("sig=a", "sig=b", "sig=b"),
    ],
)
def test_the_queries_of_a_folder_and_a_link_are_joined(server, tmp_path, folder, link, sent):
    index_page(tmp_path, f'href="b.parquet?{link}"')
    write(tmp_path / "index.html", "")
    assert rows_at(f"{server.url}/data/?{folder}") == ROWS[20:]
    assert {path for path in server.targets if "b.parquet" in path} == {f"/data/b.parquet?{sent}"}


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_saved_folder_served_without_lengths(server, tmp_path, format):
    padwise.Dataset(pa.Table.from_pylist(ROWS)).save(tmp_path / "a", format=format, num_shards=2)
    server.ranges = server.lengths = False
    assert rows_at(f"{server.url}/a") == ROWS
    shard = next(tmp_path.glob("a/data-00001*"))
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(OSError, match="data-00001.*bytes arrived"):
        rows_at(f"{server.url}/a")


def test_escaped_names_are_read_as_they_are_meant(server, tmp_path):
    write(tmp_path / "my data/set=train/a 1.parquet", ROWS[:20])
    write(tmp_path / "my data/set=test/a 1.parquet", ROWS[20:])
    for root in (server.url, tmp_path.as_uri()):
        for pattern in ("my%20data/set%3Dtr*/a%20*.parquet", "my*/set=train/a ?.parquet"):
            assert rows_at(f"{root}/{pattern}", columns=list(ROWS[0])) == ROWS[:20]
        expected = [row | {"set": "test"} for row in ROWS[20:]]
        assert rows_at(f"{root}/my%20data", split="test") == expected


def test_the_command_line_keeps_secrets_and_uses_them(server, tmp_path):
    write(tmp_path / "a.txt", "a word\n")
    server.refuse = lambda request: not request.path.endswith("?sig=secret") and 403
    code = """
        import contextlib, sys
        from padwise._cli.main import main
        with contextlib.redirect_stderr(sys.stdout):
            main(["inspect", sys.argv[1] + "/b.txt?sig=secret"])
            main(["tokenize", sys.argv[1] + "/a.txt?sig=secret", *sys.argv[2:]])
    """
    arguments = str(tmp_path / "out"), "--tokenizer", "openai-community/gpt2"
    printed = run_python(code, server.url, *arguments)
    assert "b.txt" in printed
    assert "secret" not in printed
    assert len(padwise.Dataset(tmp_path / "out")) == 1


def test_each_link_of_an_index_keeps_its_signature(server, tmp_path):
    index_page(tmp_path, "href=a=1.parquet?sig=a", "href=b.parquet?sig=b")
    signed = ("/data", "/data/", "/data/a=1.parquet?sig=a", "/data/b.parquet?sig=b", "/")
    server.refuse = lambda request: request.path not in signed and 403
    assert rows_at(f"{server.url}/data") == ROWS


def test_mirrors_that_disagree_on_a_version(server, tmp_path):
    write(tmp_path / "a.parquet", ROWS)
    server.validators = lambda path: {"ETag": f'"{server.requests % 2}"'}
    with pytest.raises(OSError, match='"check_version": False'):
        rows_at(f"{server.url}/a.parquet")
    assert rows_at(f"{server.url}/a.parquet", storage_options={"check_version": False}) == ROWS


def test_a_url_in_another_spelling(server, tmp_path):
    write(tmp_path / "a.parquet", ROWS)
    assert rows_at(f" {server.url.upper()}/a.parquet?sig=a") == ROWS
    with pytest.raises(ValueError, match="pass the URL as a str"):
        rows_at(Path(f"{server.url}/a.parquet"))


def test_a_query_does_not_hide_the_extension_of_json_lines(server, tmp_path):
    write(tmp_path / "empty.jsonl", "")
    write(tmp_path / "one.jsonl", '{"m": {"0": 1}, "n": {"0": 2}}\n')
    assert rows_at(f"{server.url}/empty.jsonl?sig=abc") == []
    assert rows_at(f"{server.url}/one.jsonl?sig=abc") == [{"m": {"0": 1}, "n": {"0": 2}}]

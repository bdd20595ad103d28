"""A reply that is not the file, or not all of it, gives no rows."""

import gzip
import zlib

import pyarrow as pa
import pytest
from file_samples import ROWS, json_lines, parquet_bytes, write

import padwise
from web_server import rows_at

PAGE = b"<!DOCTYPE html>\n<html><body>\nWho are you?\n</body></html>\n"
HTML = {"Content-Type": "text/html; charset=utf-8"}
LINES = "".join(f"line {number}\n" for number in range(20_000)).encode()


def assert_refused(url, match):
    with pytest.raises(OSError, match=match):
        padwise.Dataset(url)
    with pytest.raises(OSError, match=match):
        next(iter(padwise.Stream(url)))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv?v=1"])
@pytest.mark.parametrize(
    ("target", "headers", "body"),
    [
        ("/portal?next=/a.txt", HTML | {"Content-Length": len(PAGE)}, PAGE),
        ("/portal/", HTML, PAGE),
        ("/portal", HTML, b"Who are you?"),
        ("/portal", {"Content-Type": "text/plain"}, PAGE),
        ("/users/sign_in", {"Content-Type": "application/json"}, b'{"error": 1}'),
        (None, HTML, b"\n <form>\n"),
        (None, HTML | {"Content-Encoding": "gzip"}, gzip.compress(PAGE, mtime=0)),
        (None, {}, PAGE),
    ],
)
def test_a_sign_in_page_is_no_data(server, name, target, headers, body):
    moved, page = (302, {"Location": target}), (200, headers, body)
    server.refuse = lambda request: moved if target not in (None, request.path) else page
    assert_refused(f"{server.url}/{name}", "a.*web page.*storage_options")


def test_a_sign_in_page_that_is_served_in_ranges(server, tmp_path):
    write(tmp_path / "portal.html", PAGE)
    server.validators = lambda path: dict(HTML)
    server.refuse = lambda request: "a.txt" in request.path and (302, {"Location": "/portal.html"})
    assert_refused(f"{server.url}/a.txt", "web page")


@pytest.mark.parametrize("ranges", [True, False])
def test_a_session_that_expires(server, tmp_path, ranges):
    write(tmp_path / "a.txt", LINES)
    server.ranges = ranges
    stream = padwise.Stream(f"{server.url}/a.txt")
    server.refuse = lambda request: (200, HTML, PAGE * 100)
    with pytest.raises(OSError, match="web page"):
        next(iter(stream))


@pytest.mark.parametrize(
    "page", [(302, {"Location": "/portal"}), (200, HTML, b"<input type=password>")]
)
def test_a_subfolder_behind_a_sign_in_page(server, tmp_path, page):
    for name in ("data/a.parquet", "data/closed/b.parquet"):
        write(tmp_path / name, ROWS)
    answers = {"/data/closed/": page, "/portal": (200, HTML, PAGE)}
    server.refuse = lambda request: answers.get(request.path)
    assert_refused(f"{server.url}/data", "closed/.*web page")


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("kind", "text"), [("text/html", "<s> word"), ("text/plain", "<html>")])
def test_data_that_only_resembles_a_page_is_read(server, tmp_path, ranges, kind, text):
    write(tmp_path / "mirror/a.txt", text)
    server.ranges, server.validators = ranges, lambda path: {"Content-Type": kind}
    server.refuse = lambda request: request.path == "/a.txt" and (302, {"Location": "mirror/a.txt"})
    assert rows_at(f"{server.url}/a.txt") == [{"text": text}]


@pytest.mark.parametrize("status", [202, 204, 205, 300, 304, 400, 405, 407, 451, 501, 511])
@pytest.mark.parametrize("when", ["found", "read"])
def test_a_status_without_the_file_raises_at_once(server, tmp_path, caplog, status, when):
    write(tmp_path / "a.txt", LINES)
    stream = padwise.Stream(f"{server.url}/a.txt")
    server.refuse = lambda request: status
    with pytest.raises(OSError, match=f"a.txt.* status {status}.*; "):
        list(stream if when == "read" else padwise.Stream(f"{server.url}/a.txt"))
    assert not caplog.messages


def test_a_circle_of_redirects_raises_at_once(server, caplog):
    server.refuse = lambda request: (302, {"Location": "/a.txt"})
    assert_refused(f"{server.url}/a.txt", "redirects without end")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(LINES)),
        ("gzip", gzip.compress(gzip.compress(LINES))),
        ("deflate", zlib.compress(LINES)),
        ("br", pa.compress(LINES, "brotli", asbytes=True)),
        ("zstd", pa.compress(LINES, "zstd", asbytes=True)),
    ],
    ids=["gzip", "gzip twice", "deflate", "br", "zstd"],
)
def test_an_encoded_reply_is_read_whole_or_not_at_all(server, encoding, body):
    url, headers = f"{server.url}/a.txt", {"Content-Encoding": encoding}
    server.refuse = lambda request: (200, headers, body)
    assert len(padwise.Dataset(url)) == 20_000
    for end in (0, len(body) // 2, -1):
        server.refuse = lambda request, end=end: (200, headers, body[:end])
        with pytest.raises(OSError, match="could not read .*a.txt in 2 attempt"):
            next(iter(padwise.Stream(url, retries=1)))


def test_half_an_encoded_index_is_refused(server, tmp_path):
    write(tmp_path / "data/a.parquet", ROWS)
    page = gzip.compress(b"<a href=a.parquet>a</a>" + LINES + b"<a href=b.parquet>b</a>")
    half = 200, HTML | {"Content-Encoding": "gzip"}, page[: len(page) // 2]
    server.refuse = lambda request: request.path == "/data/" and half
    with pytest.raises(OSError, match="could not read .*data/"):
        rows_at(f"{server.url}/data")


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_short_range_is_continued(server, tmp_path, caplog, name):
    write(tmp_path / name, parquet_bytes() if name == "a.parquet" else json_lines())
    server.longest_range = 500
    assert rows_at(f"{server.url}/{name}") == ROWS
    assert not caplog.messages


@pytest.mark.parametrize("stated", [{"Content-Range": f"bytes 1-99/{len(LINES)}"}, {}])
def test_other_bytes_than_were_asked_for_are_refused(server, tmp_path, stated):
    write(tmp_path / "a.txt", LINES)
    stream = padwise.Stream(f"{server.url}/a.txt")
    server.refuse = lambda request: (206, stated, LINES[1:100] if stated else LINES)
    with pytest.raises(OSError, match="other bytes"):
        next(iter(stream))


def test_a_part_is_not_taken_for_the_whole_file(server):
    part = 206, {"Content-Range": "bytes 0-99/*", "Content-Encoding": "gzip"}
    server.refuse = lambda request: (200, {}, b"") if request.command == "HEAD" else (*part, b"")
    with pytest.raises(OSError, match="could not read"):
        rows_at(f"{server.url}/a.txt")

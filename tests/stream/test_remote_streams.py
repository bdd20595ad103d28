"""Streams over HTTP, S3 and hf://, from servers on the loopback address."""

import http.server
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from loading_samples import (
    documents,
    eventually,
    flat,
    row_numbers,
    run_python,
    streamed,
    threads_end,
    write_files,
)
from padwise import Dataset, Loader, Stream, _files
from padwise._files.storage import retry
from padwise._files.storage.filesystems import locate
from web_server import in_worker

REPOSITORY = "datasets/someone/corpus"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves a folder slowly: at the root, and as the hub serves a repository."""

    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200, sent=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])

    def head(self):
        """Each commit is a folder, and the last by name is the head."""
        return max((it.name for it in self.server.folder.iterdir() if it.is_dir()), default="")

    def folder(self):
        commit = re.search("[0-9a-f]{40}", self.path)
        return self.server.folder / (commit[0] if commit else self.head())

    def describe(self, paths):
        files = [
            {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"} for p in paths
        ]
        self.reply(json.dumps(files).encode())

    def do_POST(self):
        asked = urllib.parse.unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.describe(path for path in self.folder().iterdir() if path.name in asked)

    def do_GET(self):
        server, route = self.server, self.path.partition("?")[0]
        if route.startswith(f"/api/{REPOSITORY}/tree/"):
            return self.describe(sorted(self.folder().iterdir()))
        if route.startswith(f"/api/{REPOSITORY}"):
            return self.reply(json.dumps({"id": "someone/corpus", "sha": self.head()}).encode())
        path = self.folder() / route.rpartition("/")[2]
        if not path.is_file():
            return self.send_error(404)
        time.sleep(0.002)
        content = path.read_bytes()
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(content)
        start, stop = int(wanted[1]), int(wanted[2]) + 1
        body = content[start:stop]
        server.sent += len(body)
        has_middle = start <= len(content) // 2 < stop
        drops = has_middle and server.drops > 0
        server.drops -= drops
        return self.reply(body, 206, len(body) // 2 if drops else None)

    do_HEAD = do_GET


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    sent = 0
    drops = 0
    """How many more replies that hold the middle of a file are cut short."""

    def handle_error(self, request, address):
        """Clients hang up on replies that they do not need."""


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.url = tmp_path, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def serve(server, counts, suffix=".parquet"):
    paths = write_files(server.folder, counts, suffix, chunk=1000)
    return [f"{server.url}/{Path(path).name}" for path in paths]


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".jsonl"])
def test_a_connection_dropped_twice_in_mid_file_changes_nothing(server, suffix):
    stream = Stream(serve(server, [6000, 50], suffix), retries=2)
    server.drops = 2
    assert streamed(stream) == documents(6050)
    assert server.drops == 0


def test_a_lasting_failure_raises_in_the_consumer_with_its_cause(server):
    loader = Loader(Stream(serve(server, [6000]), retries=1), batch_size=100)
    server.drops = 2
    with pytest.raises(OSError, match="0000.parquet in 2 attempt") as caught:
        list(loader)
    assert caught.value.__cause__ is not None


def test_leaving_ends_a_back_off(server, monkeypatch):
    local = write_files(server.folder, [5], ".jsonl")
    batches = Stream(local + serve(server, [6000])).batches()
    monkeypatch.setattr(retry, "_FIRST_DELAY", 3600)
    monkeypatch.setattr(retry, "_LONGEST_DELAY", 3600)
    server.drops = 1
    next(batches)
    eventually(lambda: server.drops == 0)
    batches.close()
    threads_end()


def test_only_the_chosen_columns_are_fetched(server):
    rng = np.random.default_rng(0)
    columns = {"image": [rng.bytes(10**6) for _ in range(4)], "input_ids": documents(4)}
    pq.write_table(pa.table(columns), server.folder / "a.parquet", row_group_size=2)
    assert streamed(Stream(f"{server.url}/a.parquet", columns=["input_ids"])) == documents(4)
    assert server.sent < 10**6


def test_the_hub_is_listed_afresh_and_read_at_one_commit(server, tmp_path_factory):
    code = """
        import json, os, sys, padwise
        url, endpoint, pushed, commit = sys.argv[1:]
        options = {"endpoint": endpoint, "token": False}
        first = padwise.Stream(url, storage_options=options)
        os.rename(pushed, commit)
        second = padwise.Stream(url, storage_options=options)
        print(json.dumps([[row["input_ids"] for row in it] for it in (first, second)]))
    """
    old, pushed = server.folder / ("a" * 40), tmp_path_factory.mktemp("pushed")
    old.mkdir()
    write_files(old, [30, 12], ".parquet")
    write_files(pushed, [10, 40, 5], ".parquet")
    environment = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path_factory.mktemp("home")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_OFFLINE": "0",
    }
    arguments = server.url, str(pushed), str(server.folder / ("b" * 40))
    output = run_python(code, f"hf://{REPOSITORY}/*.parquet", *arguments, **environment)
    assert json.loads(output) == [documents(42), documents(55)]


def is_ready(endpoint):
    try:
        with urllib.request.urlopen(f"{endpoint}/minio/health/cluster", timeout=1):
            return True
    except OSError:
        return False


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The options that reach a bucket "corpus", whose files hold `documents(90)`."""
    if not shutil.which("minio"):
        pytest.skip("minio is not on PATH; conda-forge has it as minio-server")
    folder = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = {
        "endpoint_override": f"http://{address}",
        "access_key": "testing",
        "secret_key": "testing-only",
        "region": "us-east-1",
    }
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": options["access_key"],
        "MINIO_ROOT_PASSWORD": options["secret_key"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = ["minio", "server", "--quiet", "--address", address, str(folder / "data")]
    with subprocess.Popen(command, env=environment) as process:
        try:
            eventually(lambda: is_ready(options["endpoint_override"]))
            store = pyarrow.fs.S3FileSystem(allow_bucket_creation=True, **options)
            store.create_dir("corpus")
            for suffix in (".parquet", ".arrow", ".jsonl"):
                for path in map(Path, write_files(folder, [50, 8, 32], suffix)):
                    with store.open_output_stream(f"corpus/{path.name}") as upload:
                        upload.write(path.read_bytes())
            yield options
        finally:
            process.kill()


def test_a_hit_in_the_cache_fetches_nothing_from_s3(s3, tmp_path, monkeypatch):
    def opened(text):
        with pyarrow.fs.S3FileSystem(**s3).open_output_stream("corpus/cached/a.txt") as upload:
            upload.write(text)
        data = Dataset("s3://corpus/cached/a.txt", cache_dir=tmp_path, storage_options=s3)
        return data["text"].to_pylist()

    assert (opened(b"first"), opened(b"other")) == (["first"], ["other"])
    monkeypatch.setattr("padwise._files.storage.remote.Connection._fetch", None)
    assert opened(b"first") == ["first"]


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".jsonl"])
def test_s3_streams_and_resumes(s3, suffix):
    stream = Stream(f"s3://corpus/*{suffix}", storage_options=s3)
    assert streamed(stream) == documents(90)
    loader = Loader(stream.shuffle(0, 16), batch_size=4)
    before = row_numbers(itertools.islice(loader, 9))
    state = loader.state_dict()
    assert s3["secret_key"] not in repr(state)
    loader.load_state_dict(state)
    assert sorted(flat(before + row_numbers(loader))) == list(range(90))


def test_a_process_can_exit_while_it_reads_from_s3(s3):
    code = """
        import json, sys, padwise
        options = json.loads(sys.argv[1])
        stream = padwise.Stream(["s3://corpus/0000.parquet"] * 40, storage_options=options)
        rows = iter(stream.shuffle(0, 8))
        print(len(next(rows)))
    """
    assert run_python(code, json.dumps(s3)) == "1\n"


def test_s3_with_the_wrong_key_raises(s3):
    with pytest.raises(PermissionError, match="storage_options"):
        Stream("s3://corpus/0000.parquet", storage_options={**s3, "secret_key": "wrong"})


def test_an_object_that_is_replaced_in_mid_read(s3):
    def upload(word):
        with store.open_output_stream("corpus/words/a.txt") as target:
            target.write(f"{word * 100}\n".encode() * 50_000)

    store = pyarrow.fs.S3FileSystem(**s3)
    upload("old")
    (file,) = _files.find(["s3://corpus/words"], storage_options=s3)
    workers_file = in_worker(file)
    first, *_, last = _files.parts(file, None)
    assert next(_files.read_part(first, None))["text"][0].as_py() == "old" * 100
    upload("new")
    with pytest.raises(OSError, match="a.txt was replaced: its content has changed"):
        next(_files.read_part(last, None))
    with pytest.raises(OSError, match="was replaced"):
        _files.parts(workers_file, None)


@pytest.mark.parametrize("variable", ["AWS_REGION", "AWS_DEFAULT_REGION"])
@pytest.mark.parametrize("home", ["eu-west-1", "ap-south-1"])
def test_the_region_of_the_environment_is_asked_and_not_the_world(monkeypatch, variable, home):
    class Bucket(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            regions.append(self.headers["Authorization"].split("/")[2])
            self.send_response(200 if regions[-1] == home else 301)
            self.send_header("x-amz-bucket-region", home)
            self.send_header("Content-Length", "0")
            self.end_headers()

    regions, real = [], pyarrow.fs.S3FileSystem
    for name in [it for it in os.environ if it.startswith(("AWS_ENDPOINT", "AWS_REGION"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(variable, "eu-west-1")
    monkeypatch.delattr(pyarrow.fs, "resolve_s3_region")
    with Server(("127.0.0.1", 0), Bucket) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(pyarrow.fs, "S3FileSystem", partial(real, endpoint_override=endpoint))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            found, _ = locate(f"s3://{variable}-{home}/a", {"key": "dummy", "secret": "dummy"})
        finally:
            server.shutdown()
    assert (regions, found.fs.region) == (["eu-west-1"], home)


def test_s3_goes_through_the_proxy_of_the_environment(server, monkeypatch):
    targets = []
    monkeypatch.setattr(Handler, "do_HEAD", lambda it: targets.append(it.path) or it.reply(b"1"))
    for name in ("http_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", server.url)
    options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy", "region": "us-east-1"}
    _files.find(["s3://corpus/a.txt"], storage_options=options)
    assert set(targets) == {f"{server.url}/corpus/a.txt"}

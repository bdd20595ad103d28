"""Passwords, signatures and tokens reach workers and copies, but no message and no pickle."""

import base64
import copy
import multiprocessing
import pickle
import traceback
from concurrent.futures import ProcessPoolExecutor

import aiohttp
import fsspec
import pytest
from file_samples import ROWS, json_lines, write

from padwise import Dataset, Loader, Stream, _files, mix
from padwise._files.route import routed
from web_server import in_worker

SECRET = "".join(["hun", "ter2"])
BASIC = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
#: Sources that hold the secret, each with the words that say what a pickle lacks.
SOURCES = {
    "password": (f"me:{SECRET}@HOST/data/a.parquet", {}, "password"),
    "token as user": (f"{SECRET}@HOST/data", {}, "password"),
    "signature": (f"HOST/data/a.parquet?v=1&X-Amz-Signature={SECRET}", {}, "X-Amz-Signature"),
    "any name": (f"HOST/data/*.parquet?k={SECRET}", {}, "'k' in its query"),
    "bare": (f"HOST/data/a.parquet?{SECRET}", {}, "query"),
    "padded": (f"HOST/data/a.parquet?{SECRET}==", {}, "query"),
    "link": ("HOST/signed", {}, "'sig' in its query"),
    "header": ("HOST/data", {"headers": {"Authorization": SECRET}}, "'Authorization' in storage"),
    "any header": ("HOST/data", {"client_kwargs": {"headers": {"X-Who": SECRET}}}, "'X-Who'"),
    "cookie": ("HOST/data", {"cookies": {"id": SECRET}}, "'cookies'"),
    "params": ("HOST/data/a.parquet", {"params": {"token": SECRET}}, "'token'"),
}
TOKEN = "Basic " + base64.b64encode(f"{SECRET}:".encode()).decode()


@pytest.fixture
def guarded(server, tmp_path):
    """Returns the URL for a source of `SOURCES`, on a server that wants to see the secret."""

    def refuse(request):
        sent = request.path + str(request.headers)
        is_known = any(secret in sent for secret in (SECRET, BASIC, TOKEN))
        return ".parquet" in request.path and not is_known and 403

    write(tmp_path / "data/a.parquet", ROWS)
    write(tmp_path / "signed/a.parquet", ROWS)
    write(tmp_path / "signed/index.html", f"<a href=a.parquet?sig={SECRET}>a</a>")
    server.refuse = refuse
    return lambda url: "http://" + url.replace("HOST", server.url.removeprefix("http://"))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_pickle_holds_no_secret_and_says_which_is_missing(guarded, server, kind):
    url, options, words = SOURCES[kind]
    stream = Stream(guarded(url), storage_options=options)
    sources = [stream, stream.shuffle(0), Loader(stream, batch_size=4)]
    if not options:
        data = Dataset(guarded(url))
        sources += [data, data.shuffle(0), Stream(data), Loader(data, batch_size=4)]
        ids = data.select_columns(["input_ids"])
        sources += [ids.pack(64), mix([ids, ids], [1, 1]), ids.add_column("n", range(len(ids)))]
    for source in sources:
        stored = pickle.dumps({"weights": 1, "source": source})
        assert SECRET.encode() not in stored
        server.requests = 0
        checkpoint = pickle.loads(pickle.dumps(pickle.loads(stored)))
        assert checkpoint["weights"] == 1
        with pytest.raises(PermissionError, match=f"{words}.*open the source again") as caught:
            list(checkpoint["source"])
        assert SECRET not in str(caught.value)
        assert server.requests == 0


@pytest.mark.parametrize("kind", SOURCES)
def test_copies_and_workers_keep_a_secret(guarded, kind):
    url, options, _ = SOURCES[kind]
    stream = Stream(guarded(url), storage_options=options)
    for source in [stream] if options else [stream, Dataset(guarded(url))]:
        pickle.dumps(source)
        for clone in (copy.copy, copy.deepcopy, in_worker):
            assert list(clone(source)) == ROWS
            assert SECRET.encode() not in pickle.dumps(clone(source))


def count_rows(sources):
    assert [len(list(source)) for source in sources] == [len(ROWS)] * len(sources)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_real_workers_keep_a_secret(guarded, method):
    sources = [
        Stream(guarded(url), storage_options=options) for url, options, _ in SOURCES.values()
    ]
    sources.append(Dataset(guarded(SOURCES["password"][0])))
    context = multiprocessing.get_context(method)
    with ProcessPoolExecutor(1, context, initializer=count_rows, initargs=[sources]) as pool:
        assert pool.submit(count_rows, sources).result(timeout=120) is None


def test_a_cached_dataset_needs_no_secret(guarded, tmp_path):
    stored = pickle.dumps(Dataset(guarded(SOURCES["signature"][0]), cache_dir=tmp_path / "cache"))
    assert SECRET.encode() not in stored
    assert list(pickle.loads(stored)) == ROWS


@pytest.mark.parametrize(
    "query", ["download=true", "raw", "id=1aB&export=download", "file=a.csv&n=2"]
)
def test_what_is_no_secret_survives_a_pickle(server, tmp_path, query):
    write(tmp_path / "a.parquet", ROWS)
    server.refuse = lambda request: not request.path.endswith(f"?{query}") and 404
    options = {
        "headers": {"User-Agent": "me"},
        "client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_read=120)},
        "check_version": False,
    }
    url = f"{server.url}/a.parquet?{query}"
    for source in (Stream(url, storage_options=options), Dataset(url)):
        assert list(pickle.loads(pickle.dumps(source))) == ROWS


def test_an_old_pickle_keeps_its_secret_until_it_is_pickled_again(guarded):
    (file,) = _files.find([guarded(SOURCES["password"][0])])
    old = object.__new__(_files.File)
    old.__setstate__(vars(file) | {"storage_options": {"headers": {"X-Who": SECRET}}})
    assert sum(map(len, _files.read(old, None))) == len(ROWS)
    assert SECRET.encode() not in pickle.dumps(old)


@pytest.fixture
def memory():
    filesystem = fsspec.filesystem("memory")
    yield filesystem
    if filesystem.exists("/b"):
        filesystem.rm("/b", recursive=True)


@pytest.mark.parametrize(
    "url",
    [
        "memory://b/a.jsonl?sig=SECRET",
        "memory://b/a.jsonl?v=1&sig=a/SECRET",
        "memory://b/a.jsonl?SECRET",
        "memory://b/*.jsonl?k=SECRET",
        "memory://b/damaged.jsonl?sig=SECRET",
        "memory://me:a/SECRET@b/a.jsonl",
        "zip://a.jsonl::memory://b/a.zip?sig=SECRET",
        "unknown://me:SECRET@b/a?sig=SECRET",
        "s3://KEY:abc/SECRET@b/a",
        "s3://KEY:/SECRET/abc@b/a",
        "gs://KEY:12/SECRET@b/a",
        "hf://datasets/a/b/c.parquet?token=SECRET",
    ],
)
def test_no_scheme_shows_a_secret(memory, caplog, url):
    url = url.replace("SECRET", SECRET)
    memory.pipe(f"/b/damaged.jsonl?sig={SECRET}", b'{"a": 1}\n{"a"')
    printed = ""
    for use in (lambda: list(Stream(url, retries=0)), lambda: Dataset({"a": [1]}).save(url)):
        with pytest.raises((OSError, ValueError)) as caught:
            use()
        printed += "".join(traceback.format_exception(caught.value))
    assert SECRET not in printed + caplog.text


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://me:a/b?c@host/a?sig=x", "https://host/a"),
        ("https://me:p@ss@host/a@b", "https://host/a@b"),
        ("zip://a::https://token@host/a.zip", "zip://a::https://host/a.zip"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("http://host/a?url=http://me:x@other/a", "http://host/a"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("s3://b/10:30/a@b", "s3://b/10:30/a@b"),
        ("hf://datasets/a/b@main/part-?.parquet", "hf://datasets/a/b@main/part-?.parquet"),
    ],
)
def test_a_name_leads_back_to_its_url(url, name):
    found, route = routed(url)
    assert (found, route.url(found)) == (name, url)


@pytest.mark.parametrize("source", ["y?ar=1/*.jsonl", "year=1/a?n=1.jsonl", "year=?/a-n=?.jsonl"])
def test_a_question_mark_is_still_a_wildcard_in_a_bucket(memory, source):
    memory.pipe("/b/year=1/a-n=1.jsonl", json_lines().encode())
    assert (
        list(pickle.loads(pickle.dumps(Stream(f"memory://b/{source}", columns=list(ROWS[0])))))
        == ROWS
    )


def test_a_dataset_takes_storage_options(guarded):
    url, options, named = SOURCES["header"]
    with pytest.raises(PermissionError):
        Dataset(guarded(url))
    data = Dataset(guarded(url), storage_options=options)
    assert list(data) == ROWS
    stored = pickle.dumps(data)
    assert SECRET.encode() not in stored
    with pytest.raises(PermissionError, match=named):
        len(pickle.loads(stored))

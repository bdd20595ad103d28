"""The fsspec file system for each kind of URL, with the settings that real servers need."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import fsspec

from padwise._files.route import Route, is_http
from padwise._files.secrets import require_whole
from padwise._files.storage.retry import NotTheFile

#: The one storage option that is padwise's own.
CHECK_VERSION = "check_version"
#: Seconds of silence after which a request fails. One that keeps receiving may take any time.
_TIMEOUT = 30
_HTTP_URL = re.compile(r"(https?://[^/?#]*)([^?#]*)([^#]*)")
_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))

# `datasets` users write S3 options the way s3fs and boto name them.
_S3_OPTIONS = {
    "key": "access_key",
    "aws_access_key_id": "access_key",
    "secret": "secret_key",
    "aws_secret_access_key": "secret_key",
    "token": "session_token",
    "aws_session_token": "session_token",
    "anon": "anonymous",
    "endpoint_url": "endpoint_override",
    "region_name": "region",
}


def locate(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """Returns the file system that serves `url`, and the path within that file system."""
    require_whole(url, options)
    options = {key: value for key, value in options.items() if key != CHECK_VERSION}
    scheme, _, path = url.partition("://")
    if scheme in ("s3", "s3a"):
        flat = {**options, **options.get("client_kwargs", {})}
        flat.pop("client_kwargs", None)
        settings = tuple((_S3_OPTIONS.get(key, key), value) for key, value in flat.items())
        return _s3(os.getpid(), path.partition("/")[0], _Settings(settings)), path
    if is_http(url):
        return _http(url, options), _encoded(url)
    filesystem, path = fsspec.core.url_to_fs(url, **options)
    return filesystem, path


def _http(url: str, options: Mapping[str, Any]) -> Any:
    import aiohttp

    # Sizes and ranges must count the stored bytes, not a compressed reply.
    headers = {**options.get("headers", {}), "Accept-Encoding": "identity"}
    own_client = options.get("client_kwargs") or {}
    # With `trust_env`, aiohttp also reads ~/.netrc, and refuses to combine those credentials with
    # an Authorization header.
    is_authorized = "authorization" in map(
        str.lower, [*headers, *(own_client.get("headers") or ())]
    )
    client = {
        "timeout": aiohttp.ClientTimeout(sock_connect=_TIMEOUT, sock_read=_TIMEOUT),
        "requote_redirect_url": False,
        "trust_env": not is_authorized,
        **own_client,
        "raise_for_status": require_content,
        # `web.Reply` decodes, because aiohttp accepts an encoded body that is cut off.
        "auto_decompress": False,
    }
    defaults: dict[str, Any] = {"encoded": True}
    if is_authorized and not {"trust_env", "proxy"} & own_client.keys():
        defaults["proxy"] = _proxy(url)
    return fsspec.filesystem(
        "http", **{**defaults, **options, "headers": headers, "client_kwargs": client}
    )


async def require_content(reply: Any) -> None:
    """Raises unless a reply's status says that it holds content. aiohttp accepts all below 400."""
    reply.raise_for_status()
    if reply.status not in (200, 203, 206):
        reply.close()
        raise NotTheFile(
            f"the server answered with the status {reply.status}, and not with its content; "
            "check the URL, or try again once the file is ready"
        )


def _encoded(url: str) -> str:
    """Returns `url` with only those characters escaped that a request cannot hold.

    Everything else keeps its spelling, because the signature of a signed URL depends on it.
    """
    from yarl import URL

    origin, path, query = _HTTP_URL.findall(url)[0]
    path = quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", path), safe="/%:@!$&'()*+,;=")
    return f"{str(URL(origin)).rstrip('/')}{path}{quote(query, safe=_PRINTABLE)}"


def _proxy(url: str) -> str | None:
    """Returns the proxy that the environment names for `url`, if any."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class _Settings(tuple[tuple[str, Any], ...]):
    """S3 options that are hashable even when a value, such as `proxy_options`, is a dict."""

    def __hash__(self) -> int:
        return hash(repr(self))


@functools.lru_cache(maxsize=16)
def _s3(process: int, bucket: str, settings: _Settings) -> Any:
    """Returns the file system for an S3 bucket.

    `process` is part of the cache key, because a forked child must not share its parent's
    connections.
    """
    from fsspec.implementations.arrow import ArrowFSWrapper
    from pyarrow import fs

    options = dict(settings)
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        options.setdefault("endpoint_override", endpoint)
    host = options.get("endpoint_override") or "s3.amazonaws.com"
    if proxy := _proxy(host if "://" in host else f"{options.get('scheme', 'https')}://{host}"):
        options.setdefault("proxy_options", proxy)
    if not options.get("region"):
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if options.get("endpoint_override"):
            options["region"] = region
        elif region or options.get("proxy_options"):
            # `resolve_s3_region` asks the global endpoint, and would bypass this region or proxy.
            options["region"] = _bucket_region(bucket, {**options, "region": region or "us-east-1"})
        else:
            options["region"] = fs.resolve_s3_region(bucket)
    return ArrowFSWrapper(fs.S3FileSystem(**options), skip_instance_cache=True)


def _bucket_region(bucket: str, options: Mapping[str, Any]) -> Any:
    """Returns the region in `options`, unless its endpoint names another one for the bucket."""
    from pyarrow import fs

    try:
        fs.S3FileSystem(**options).get_file_info(bucket)
    except OSError as error:
        # Any failure but a wrong region is ignored here. The request for the data will report it.
        if elsewhere := re.search(r"bucket is located in '([\w-]+)'", str(error)):
            return elsewhere[1]
    return options["region"]


class HubCommits:
    """Pins `hf://` URLs to the commit that their branch has now, once for each branch."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._filesystem: Any = None
        self._commits: dict[tuple[str, str, str], str | None] = {}

    def route(self, url: str) -> Route:
        """Returns a route that pins `url` to a commit, or a plain route if there is no commit."""
        if self._filesystem is None:
            # A cached file system would remember which paths were missing earlier.
            options = {**self._options, "skip_instance_cache": True}
            self._filesystem = fsspec.filesystem("hf", **options)
        found = self._filesystem.resolve_path(url)
        if not hasattr(found, "revision"):
            # The URL names a bucket, which has no commits.
            self._forget_listings()
            return Route()
        branch = found.repo_type, found.repo_id, found.revision
        if branch not in self._commits:
            self._commits[branch] = self._commit(*branch)
        if self._commits[branch] is None:
            self._forget_listings()
            return Route()
        root = url.removesuffix(found.path_in_repo).rstrip("/")
        return Route(root, f"{root.partition('@')[0]}@{self._commits[branch]}", is_pinned=True)

    def _commit(self, kind: str, repository: str, revision: str) -> Any:
        from huggingface_hub import HfApi

        api = HfApi(self._filesystem.endpoint, self._filesystem.token)
        return api.repo_info(repository, repo_type=kind, revision=revision, timeout=_TIMEOUT).sha

    def _forget_listings(self) -> None:
        type(self._filesystem).clear_instance_cache()

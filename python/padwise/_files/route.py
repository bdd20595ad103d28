"""Splits a URL into a name that messages can show, and a route that holds its secrets."""

import re
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from padwise._files.secrets import SECRET_KEY, USER, missing, secret_of_query
from padwise._util.pickling import HoldsSecrets, Picklable, Pickled

_KEY_AND_VALUE = re.compile(r"\?[^/?]*=")
#: Outside HTTP, a "?" is most often a wildcard. It may start a query before a key and "=", or after
#: the extension of the last name.
_QUERY_OF_PATH = re.compile(r"\?(?=[\w.%-]+=)|(?<=\.)\w+\?(?=\w[^./*]*$)")
_BUCKETS = ("s3://", "s3a://", "gs://", "gcs://")
#: The key in `Route.withheld` that stands for every file.
_ALL = ""


@dataclass(frozen=True, eq=False)
class Route(HoldsSecrets, Picklable):
    """What it takes to turn the names of one source's files back into their URLs."""

    _pickled = Pickled(
        "route",
        "shown_root",
        "real_root",
        "query",
        "is_pinned",
        "versions",
        "own_queries",
        "withheld",
    )

    #: The start of each name, which `url` replaces with `real_root`.
    shown_root: str = ""
    #: The start of each URL. It may hold a password, or the commit that the URL is pinned to.
    real_root: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    #: Whether the URLs name a commit of the Hugging Face Hub, so that their content cannot change.
    is_pinned: bool = False
    #: The version, such as an ETag, in which each file was first seen, by file name.
    versions: dict[str, str] = field(default_factory=dict, repr=False)
    #: The query of the link to each file on an index page, by file name.
    own_queries: dict[str, str] = field(default_factory=dict, repr=False)
    #: A phrase for each secret that a pickle has left out, such as "its password", by file name.
    withheld: dict[str, str] | None = None
    #: Whether what was taken for a query may instead start with the wildcard "?".
    may_be_glob: bool = False

    def url(self, name: str) -> str:
        if self.withheld and (secret := self.withheld.get(_ALL) or self.withheld.get(name)):
            raise missing(name, secret)
        query = self.query
        if own := self.own_queries.get(name):
            keys = {pair.partition("=")[0] for pair in own.split("&")}
            shared = (pair for pair in query[1:].split("&") if pair.partition("=")[0] not in keys)
            query = "?" + "&".join([*filter(None, shared), own])
        return self.real_root + name.removeprefix(self.shown_root) + query

    def _reduce_with_secrets(self) -> tuple[Any, ...]:
        return Picklable.__reduce__(self)

    def _reduce_without_secrets(self) -> tuple[Any, ...]:
        secrets = {name: secret_of_query(own) for name, own in self.own_queries.items()}
        # GitHub's URLs put a repository where a password would stand.
        has_password = self.real_root.endswith("@") and self.shown_root != "github://"
        secrets[_ALL] = "its password" if has_password else secret_of_query(self.query)
        withheld = {name: secret for name, secret in secrets.items() if secret}
        own_queries = {name: own for name, own in self.own_queries.items() if name not in withheld}
        route = replace(self, own_queries=own_queries, withheld=withheld or self.withheld)
        if _ALL in withheld:
            route = replace(route, real_root=self.shown_root, query="")
        return route._reduce_with_secrets()


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def unquoted(name: str, piece: str) -> str:
    """Returns `piece`, which is cut from `name`, with any URL escapes undone.

    Only HTTP URLs escape names, so "a%20b" becomes "a b" there and stays as it is elsewhere.
    """
    return unquote(piece) if is_http(name) else piece


def routed(url: str, is_glob: bool = False) -> tuple[str, Route]:
    """Returns a URL's name, which has no password or query, and the route that restores them.

    With `is_glob`, a "?" is a wildcard, except in an HTTP URL if a key and "=" follow it.
    """
    url = re.sub(r"(?i)^\s*https?:", lambda scheme: scheme[0].strip().lower(), url)
    shown = real = ""
    for user in USER.finditer(url):
        before = url[: user.start()]
        # Azure URLs put the container where a user would stand, and a container is no secret.
        if not _KEY_AND_VALUE.search(before) and (is_http(_last_of(before)) or ":" in user[0]):
            shown, real = before, url[: user.end()]
            url = shown + url[user.end() :]
            break
    is_web = is_http(url) or is_http(_last_of(url))
    start = _start_of_web_query(url, is_glob) if is_web else _start_of_query(url, is_glob)
    name, query = (url.rstrip("/"), "") if start is None else (url[:start], url[start:])
    if _last_of(shown).lower() in _BUCKETS:
        raise ValueError(f"the URL of {name} holds a password; give it in storage_options")
    if query and name.startswith("hf://"):
        raise ValueError(
            f"{name} takes no query; give a token in storage_options, and a revision after an @"
        )
    may_be_glob = bool(query) and not (is_web and _KEY_AND_VALUE.match(query))
    return name, Route(shown, real, query, may_be_glob=may_be_glob)


def _last_of(chain: str) -> str:
    """Returns the URL that holds the bytes in a chain such as "zip://a.csv::s3://b/a.zip"."""
    return re.split(r"::(?=\w+://)", chain)[-1]


def _start_of_web_query(url: str, is_glob: bool) -> int | None:
    mark = _KEY_AND_VALUE.search(url) if is_glob else re.search(r"\?", url)
    return mark.start() if mark else None


def _start_of_query(url: str, is_glob: bool) -> int | None:
    if is_glob or not (mark := _QUERY_OF_PATH.search(url)):
        return None
    rest = url[mark.end() :]
    is_path = ("/" in rest or "*" in rest) and not SECRET_KEY.search(rest)
    return None if is_path else mark.end() - 1

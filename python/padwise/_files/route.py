"""Splits a URL into a name that messages can show, and a route that holds its secrets."""

import re
from dataclasses import dataclass, field

from padwise._util.pickling import Picklable, Pickled

_USER = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY_IN_TEXT = re.compile(r"(://[^?\s]*)\?\S*")
_KEY_AND_VALUE = re.compile(r"\?[^/?]*=")


@dataclass(frozen=True, eq=False)
class Route(Picklable):
    """What it takes to turn the names of one source's files back into their URLs."""

    _pickled = Pickled(
        "route", "shown_root", "real_root", "query", "is_pinned", "versions", "own_queries"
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

    def url(self, name: str) -> str:
        query = self.query
        if own := self.own_queries.get(name):
            query = f"?{own}" if query[1:] in own else f"{query}&{own}"
        return self.real_root + name.removeprefix(self.shown_root) + query

    @property
    def may_be_glob(self) -> bool:
        """Whether what was taken for a query may instead start with the wildcard "?"."""
        return bool(self.query) and not _KEY_AND_VALUE.match(self.query)


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def routed(url: str, is_glob: bool = False) -> tuple[str, Route]:
    """Returns a URL's name, which has no password or query, and the route that restores them.

    With `is_glob`, a "?" is a wildcard unless a key and "=" follow it.
    """
    url = re.sub(r"(?i)^\s*https?:", lambda scheme: scheme[0].strip().lower(), url)
    mark = _KEY_AND_VALUE.search(url) if is_glob else re.search(r"\?", url)
    if mark and (is_http(url) or is_http(url.rpartition("::")[2])):
        name, query = url[: mark.start()], url[mark.start() :]
    else:
        name, query = url.rstrip("/"), ""
    user = _USER.search(name)
    # Azure URLs put the container where a user would stand, and a container is no secret.
    if not user or not (is_http(name) or ":" in user[0]):
        return name, Route(query=query)
    shown, real = name[: user.start()], name[: user.end()]
    return shown + name[user.end() :], Route(shown, real, query)


def without_secrets(text: str) -> str:
    """Returns `text` with the user, password and query removed from every URL.

    This is meant for the messages of other libraries, which may also name the target of a redirect.
    """
    return _QUERY_IN_TEXT.sub(r"\1", _USER.sub("", text))

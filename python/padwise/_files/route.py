"""A URL in two parts: the name that messages show, and what else it takes to get there."""

import re
from dataclasses import dataclass, field

from padwise._util.pickling import Picklable, Pickled

_USER = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY_IN_TEXT = re.compile(r"(://[^?\s]*)\?\S*")
_KEY_AND_VALUE = re.compile(r"\?[^/?]*=")


@dataclass(frozen=True, eq=False)
class Route(Picklable):
    """From the names of one source's files to their URLs."""

    _pickled = Pickled(
        "route", "shown_root", "real_root", "query", "is_pinned", "versions", "own_queries"
    )

    shown_root: str = ""
    real_root: str = field(default="", repr=False)
    """With the password, or pinned to a commit."""
    query: str = field(default="", repr=False)
    is_pinned: bool = False
    versions: dict[str, str] = field(default_factory=dict, repr=False)
    """By name, the version in which each file was first seen."""
    own_queries: dict[str, str] = field(default_factory=dict, repr=False)
    """By name, that of a link on an index page."""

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
    """The name for a URL, without its password or query, and the way back."""
    url = re.sub(r"(?i)^\s*https?:", lambda scheme: scheme[0].strip().lower(), url)
    mark = _KEY_AND_VALUE.search(url) if is_glob else re.search(r"\?", url)
    if mark and (is_http(url) or is_http(url.rpartition("::")[2])):
        name, query = url[: mark.start()], url[mark.start() :]
    else:
        name, query = url.rstrip("/"), ""
    user = _USER.search(name)
    # Azure names a container in the place of a user.
    if not user or not (is_http(name) or ":" in user[0]):
        return name, Route(query=query)
    shown, real = name[: user.start()], name[: user.end()]
    return shown + name[user.end() :], Route(shown, real, query)


def without_secrets(text: str) -> str:
    """For the messages of other libraries, which may also name where a redirect led."""
    return _QUERY_IN_TEXT.sub(r"\1", _USER.sub("", text))

"""Finds the files of a folder on a web server, from the links on the folder's index page."""

import re
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

#: The query keys that select another page of an index. Other links from a page to itself only sort
#: it or change its look.
_PAGING_KEY = re.compile(r"(?i)^pg?$|page|offset|start|skip|marker|cursor|after|next|continu")
_PAGING_TEXT = re.compile(r"(?i)\W*(next|more|older)( page)?\W*")


class Child(NamedTuple):
    #: The child's name as the page spells it, with any URL escapes.
    base: str
    is_folder: bool
    query: str


class Index(NamedTuple):
    children: list[Child]
    #: Whether `children` may be incomplete, because the page links to further pages, or into a
    #: subfolder that it does not list.
    is_partial: bool


def parse_index(folder: str, page: bytes) -> Index:
    """Returns the children that `page` links to. `folder` is its URL, and ends with a slash."""
    links = _Links()
    links.feed(page.decode(errors="replace"))
    here = urlsplit(folder)
    own_path = _steps(here.path)
    children: dict[str, Child] = {}
    subfolders, is_partial = set(), False
    for target, leads_on in links.found:
        try:
            link = urlsplit(urljoin(folder, target))
        except ValueError:
            continue
        if link.scheme not in ("http", "https") or link.hostname != here.hostname:
            continue
        steps = _steps(link.path)
        below = steps[len(own_path) :] if steps[: len(own_path)] == own_path else None
        if leads_on:
            is_partial = True
        elif below == []:
            pairs = parse_qsl(link.query)
            is_partial |= any(_PAGING_KEY.search(key) and value != "0" for key, value in pairs)
        elif below and len(below) > 1:
            subfolders.add(below[0])
        # If a file has several links, one without a query wins, since the others are ways to view
        # the file.
        elif below and (below[0] not in children or not link.query):
            base = link.path.rstrip("/").rpartition("/")[2]
            children[below[0]] = Child(base, link.path.endswith("/"), link.query)
    return Index(list(children.values()), is_partial or not subfolders <= children.keys())


def _steps(path: str) -> list[str]:
    return [unquote(step, errors="surrogateescape") for step in path.split("/") if step]


class _Links(HTMLParser):
    """Collects the links of an HTML page."""

    def __init__(self) -> None:
        super().__init__()
        #: The target of each link, and whether the link is marked as leading to the next page.
        self.found: list[tuple[str, bool]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        is_next = "next" in (attributes.get("rel") or "").lower().split()
        if (target := attributes.get("href")) and (tag == "a" or is_next):
            self.found.append((target.strip(), is_next))

    def handle_data(self, data: str) -> None:
        if self.found and self.lasttag == "a" and _PAGING_TEXT.fullmatch(data):
            target = self.found[-1][0]
            # A link with a text such as "next" leads to the next page, unless that text is just the
            # name of the file or folder that it points to.
            self.found[-1] = target, not target.rstrip("/").endswith(data.strip(" /"))

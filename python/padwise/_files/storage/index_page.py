"""Finds the files of a folder on a web server, from the links on the folder's index page."""

import re
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

from padwise._files.filenames import has_data_extension

#: The query keys that select another page of an index. Other links from a page to itself only sort
#: it or change its look.
_PAGING_KEY = re.compile(r"(?i)^pg?$|page|offset|start|skip|marker|cursor|after|next|continu")
_PAGING_TEXT = re.compile(
    r"(?i)\W*((show |load )?(next|more|older)( page| \d+)?|last page|(page )?\d+)\W*"
    r"|\s*[\u00bb\u203a\u2192>]+\s*"
)
_LONGEST_TEXT = 100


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
    asks_for_password: bool


def parse_index(folder: str, page: bytes) -> Index:
    """Returns the children that `page` links to. `folder` is its URL, and ends with a slash."""
    links = _Links()
    links.feed(page.decode(errors="replace"))
    here = urlsplit(folder)
    own_path = _steps(here.path)
    children: dict[str, Child] = {}
    subfolders, is_partial = set(), False
    for target, is_next, text in links.found:
        try:
            link = urlsplit(urljoin(folder, target))
        except ValueError:
            continue
        if link.scheme not in ("http", "https") or link.hostname != here.hostname:
            continue
        steps = _steps(link.path)
        below = steps[len(own_path) :] if steps[: len(own_path)] == own_path else None
        base = steps[-1] if steps else ""
        # A text such as "next" or "2" leads to another page, unless it just names a file or folder.
        is_name = base.endswith(text.strip().strip("/")) or has_data_extension(base)
        if is_next or (below != [] and not is_name and _PAGING_TEXT.fullmatch(text)):
            is_partial = True
        elif below == []:
            pairs = [pair for pair in parse_qsl(link.query) if not _is_first_page(*pair)]
            is_partial |= any(_PAGING_KEY.search(key) for key, _ in pairs)
            is_partial |= bool(pairs and _PAGING_TEXT.fullmatch(text))
        elif below and len(below) > 1:
            if "." not in base or has_data_extension(base):
                subfolders.add(below[0])
        # If a file has several links, one without a query wins, since the others are ways to view
        # the file.
        elif below and (below[0] not in children or not link.query):
            spelled = link.path.rstrip("/").rpartition("/")[2]
            children[below[0]] = Child(spelled, link.path.endswith("/"), link.query)
    is_partial |= not subfolders <= children.keys()
    return Index(list(children.values()), is_partial, links.has_password_field)


def _is_first_page(key: str, value: str) -> bool:
    return value == "0" or (value == "1" and key.lower() in ("p", "pg", "page"))


def _steps(path: str) -> list[str]:
    return [unquote(step, errors="surrogateescape") for step in path.split("/") if step]


class _Links(HTMLParser):
    """Collects the links of an HTML page."""

    def __init__(self) -> None:
        super().__init__()
        #: The target of each link, whether it is marked as leading to the next page, and its text.
        self.found: list[tuple[str, bool, str]] = []
        self.has_password_field = False
        self._is_in_link = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in attrs}
        self.has_password_field |= attributes.get("type", "").lower() == "password"
        is_next = "next" in attributes.get("rel", "").lower().split()
        if (target := attributes.get("href")) and (tag == "a" or is_next):
            self.found.append((target.strip(), is_next, ""))
            self._is_in_link = tag == "a"

    def handle_endtag(self, tag: str) -> None:
        self._is_in_link &= tag != "a"

    def handle_data(self, data: str) -> None:
        if self._is_in_link:
            target, is_next, text = self.found[-1]
            self.found[-1] = target, is_next, (text + data.strip())[:_LONGEST_TEXT]

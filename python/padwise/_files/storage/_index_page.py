"""The files that a web server's page for a folder links to."""

import re
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

# Other links to the page itself only sort it, or change its look.
_PAGING_KEY = re.compile(r"^p$|page|offset|start|skip|marker|cursor|after|next|continu")


class Index(NamedTuple):
    #: By name, as the page spells it, whether each is a folder.
    children: dict[str, bool]
    has_more_pages: bool


def parse(folder: str, page: bytes) -> Index:
    """`folder` is the URL of the page, and ends with a slash."""
    links = _Links()
    links.feed(page.decode(errors="replace"))
    here = urlsplit(folder)
    own_path = _steps(here.path)
    children: dict[str, tuple[str, bool]] = {}
    has_more_pages = links.has_next
    for target in links.targets:
        try:
            link = urlsplit(urljoin(folder, target))
        except ValueError:
            continue
        if link.scheme not in ("http", "https") or link.hostname != here.hostname:
            continue
        steps = _steps(link.path)
        if steps == own_path:
            has_more_pages |= any(_PAGING_KEY.search(key) for key, _ in parse_qsl(link.query))
        elif steps[:-1] == own_path:
            base = link.path.rstrip("/").rpartition("/")[2]
            children.setdefault(steps[-1], (base, link.path.endswith("/")))
    return Index(dict(children.values()), has_more_pages)


def _steps(path: str) -> list[str]:
    return [unquote(step, errors="surrogateescape") for step in path.split("/") if step]


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.has_next = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if target := attributes.get("href"):
            if "next" in (attributes.get("rel") or "").lower().split():
                self.has_next = True
            elif tag == "a":
                self.targets.append(target.strip())

"""One small interface for listing folders and looking up files, local or remote.

fsspec's own `find` and `glob` are not used, because they skip a folder that they fail to list.
"""

import errno
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from padwise._errors import DataError
from padwise._files import filenames
from padwise._files.file import File, MissingFiles
from padwise._files.paths import is_url
from padwise._files.route import Route, is_http, unquoted
from padwise._files.secrets import StorageOptions
from padwise._files.storage import remote, web
from padwise._files.storage.filesystems import locate
from padwise._files.storage.index_page import Index, parse_index
from padwise._files.storage.retry import Retry


@dataclass(frozen=True)
class Entry:
    """A file or a folder in a store."""

    #: An absolute path or a URL.
    name: str
    is_folder: bool
    size: int | None = None

    @property
    def base(self) -> str:
        return unquoted(self.name, self.name.rpartition("/")[2])

    @property
    def parent(self) -> str:
        return self.name.rpartition("/")[0]

    def below(self, folder: str) -> str:
        """Returns the entry's path relative to `folder`, with any URL escapes undone."""
        return unquoted(self.name, self.name.removeprefix(f"{folder}/"))


@dataclass(frozen=True)
class Store:
    """Looks up files and folders during one search of one source. It lists each folder once."""

    options: Mapping[str, Any]
    retry: Retry
    route: Route = field(default_factory=Route)
    listings: dict[str, list[Entry]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.options, StorageOptions):
            object.__setattr__(self, "options", StorageOptions(self.options))

    @classmethod
    def of(cls, file: File) -> "Store":
        return cls(file.storage_options, Retry(file.retries), file.route)

    def entry(self, name: str) -> Entry | None:
        """Returns the file or folder at `name`, or None if there is none."""
        if not is_url(name):
            return _local_entry(name)
        try:
            info = self._ask("info", name)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            if self._is_served_with_slash(name):
                return Entry(name.rstrip("/"), True)
            if isinstance(error, PermissionError):
                raise
            return None
        entry = Entry(name, False, info.get("size"))
        reached = info.get("url", "").partition("?")[0]
        is_index = info.get("mimetype") == "text/html" and reached.endswith("/")
        # A data file that redirects to a page such as "/login/" is no folder.
        is_renamed = Entry(reached[:-1], True).base != entry.base
        if info["type"] == "directory" or (
            is_index and not (is_renamed and filenames.has_data_extension(entry.base))
        ):
            return Entry(name.rstrip("/"), True)
        return entry

    def _is_served_with_slash(self, name: str) -> bool:
        """Returns whether `name` is an HTTP folder, which some servers know only with its slash."""

        def request() -> bool:
            with web.get(self.route.url(f"{name}/"), self.options) as reply:
                return reply.is_html and not reply.is_renamed

        if is_http(name) and not (name.endswith("/") or "*" in name or filenames.partner(name)):
            with suppress(OSError):
                return self.retry.run(name, request)
        return False

    def children(self, folder: str) -> list[Entry]:
        if folder not in self.listings:
            if not is_url(folder):
                with os.scandir(f"{folder}/") as found:
                    entries = [Entry(f"{folder}/{child.name}", child.is_dir()) for child in found]
            else:
                entries = self._linked(folder) if is_http(folder) else self._listed(folder)
            self.listings[folder] = entries
        return self.listings[folder]

    def _linked(self, folder: str) -> list[Entry]:
        """Returns the children of an HTTP folder from its index page, and notes their queries."""
        index = self.retry.run(f"{folder}/", lambda: self._index(f"{folder}/"))
        if index.is_partial:
            raise MissingFiles(
                f"the index of {folder} has several pages, or links past its subfolders, so files "
                "would be left out; pass the URLs of all files as a list"
            )
        signed = (child for child in index.children if child.query and not child.is_folder)
        self.route.own_queries.update({f"{folder}/{child.base}": child.query for child in signed})
        return [Entry(f"{folder}/{child.base}", child.is_folder) for child in index.children]

    def _index(self, page: str) -> Index:
        reply, body = self._get(page)
        index = parse_index(page, body)
        if not index.children and (reply.is_renamed or index.asks_for_password):
            raise web.web_page()
        return index._replace(is_partial=index.is_partial or reply.has_next_page)

    def _get(self, name: str) -> tuple[web.Reply, bytes]:
        with web.get(self.route.url(name), self.options) as reply:
            return reply, b"".join(reply.chunks())

    def _listed(self, folder: str) -> list[Entry]:
        """Returns the children of a remote folder from its file system's listing."""
        own_path = locate(self.route.url(folder), self.options)[1].rstrip("/")
        entries: dict[str, Entry] = {}
        for info in self._ask("ls", folder, detail=True, fresh=True):
            path = info["name"].rstrip("/")
            base, is_folder = path.rpartition("/")[2], info["type"] == "directory"
            # Stores may list the folder itself, or an empty object that stands for a folder.
            if path != own_path and (is_folder or base not in entries):
                entries[base] = Entry(f"{folder}/{base}", is_folder, info["size"])
        return list(entries.values())

    def contents(self, name: str) -> bytes:
        if is_http(name):
            return self.retry.run(name, lambda: self._get(name)[1])
        if is_url(name):
            return bytes(self._ask("cat_file", name))
        with open(name, "rb") as handle:
            return handle.read()

    def file(self, entry: Entry, saved_size: int | None = None) -> File:
        """Returns the `File` for `entry`. `saved_size` is used if an HTTP server gives no size."""
        if not is_url(entry.name):
            status = os.stat(entry.name)
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{entry.name} is a pipe or a device; write it to a file first")
            return File(entry.name, status.st_size, status.st_mtime_ns, retries=self.retry.times)
        size = self._ask("info", entry.name).get("size") if entry.size is None else entry.size
        file = File(
            entry.name,
            size or 0,
            storage_options=self.options,
            route=self.route,
            retries=self.retry.times,
        )
        if not is_http(file.name):
            return file
        if not size:
            return replace(file, size=saved_size or 0, seekable=False)
        return replace(file, seekable=self.retry.run(file.name, lambda: remote.serves_ranges(file)))

    def _ask(self, method: str, name: str, fresh: bool = False, **arguments: Any) -> Any:
        """Calls a method of the remote file system on `name`, with retries.

        With `fresh`, the file system first forgets what it has cached about that path.
        """

        def request() -> Any:
            filesystem, path = locate(self.route.url(name), self.options)
            if fresh and not self.route.is_pinned:  # File systems remember their listings.
                filesystem.invalidate_cache(path)
            return getattr(filesystem, method)(path, **arguments)

        return self.retry.run(name, request)


def _local_entry(name: str) -> Entry | None:
    try:
        return Entry(name, stat.S_ISDIR(os.stat(name).st_mode))
    except OSError as error:
        # Windows answers with EINVAL for a name that holds a wildcard.
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
            return None
        raise

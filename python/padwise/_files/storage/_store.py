"""Looking at folders, local or remote, through one small interface.

fsspec's own `find` and `glob` pass over a folder that they fail to list, so they are not used.
"""

import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from padwise._errors import DataError
from padwise._files._file import File, is_url
from padwise._files.storage import _remote
from padwise._files.storage._retry import Retry


@dataclass(frozen=True)
class Entry:
    name: str
    """An absolute path or a URL."""
    is_folder: bool
    size: int | None = None

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def parent(self) -> str:
        return self.name.rpartition("/")[0]


@dataclass(frozen=True)
class Store:
    options: Mapping[str, Any]
    retry: Retry

    def entry(self, name: str) -> Entry | None:
        """What is at `name`, if anything."""
        try:
            if not is_url(name):
                return Entry(name, stat.S_ISDIR(os.stat(name).st_mode))
            info = self.ask("info", name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_index = info.get("mimetype") == "text/html" and info.get("url", "").endswith("/")
        return Entry(name, is_index or info["type"] == "directory", info.get("size"))

    def children(self, folder: str) -> list[Entry]:
        if not is_url(folder):
            with os.scandir(folder or "/") as found:
                return [Entry(f"{folder}/{each.name}", each.is_dir()) for each in found]
        http = _remote.is_http(folder)
        own_path = _remote.locate(folder, self.options)[1].rstrip("/")
        entries = {}
        for info in self.ask("ls", folder + "/" if http else folder, detail=True):
            path = info["name"].rstrip("/")
            base = path.rpartition("/")[2]
            # Stores may list the folder itself, and an index page has links that only sort it.
            if path != own_path and not (http and base.startswith("?")):
                entries[base] = Entry(f"{folder}/{base}", info["type"] == "directory", info["size"])
        return list(entries.values())

    def contents(self, name: str) -> bytes:
        if is_url(name):
            return bytes(self.ask("cat_file", name))
        with open(name, "rb") as handle:
            return handle.read()

    def file(self, entry: Entry) -> File:
        if not is_url(entry.name):
            status = os.stat(entry.name)
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{entry.name} is a pipe or a device; write it to a file first")
            return File(entry.name, status.st_size, status.st_mtime_ns)
        size = self.ask("info", entry.name).get("size") if entry.size is None else entry.size
        file = File(entry.name, size or 0, storage_options=self.options)
        if not _remote.is_http(file.name):
            return file
        seekable = bool(size) and self.retry.run(file.name, lambda: _remote.serves_ranges(file))
        return replace(file, seekable=seekable)

    def ask(self, method: str, url: str, **arguments: Any) -> Any:
        def request() -> Any:
            filesystem, path = _remote.locate(url, self.options)
            return getattr(filesystem, method)(path, **arguments)

        return self.retry.run(url, request)

"""Which failed reads are tried again, and after how long."""

import errno
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

_FIRST_DELAY, _LONGEST_DELAY = 0.2, 10.0
#: What NFS and FUSE mounts report while their server is away.
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)


class ReadFailed(OSError):
    """The bytes did not arrive, which says nothing about whether they are good."""


@dataclass(frozen=True)
class Retry:
    """How often to try again, and the event that ends the waiting."""

    times: int = 0
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, url: str, request: Callable[[], T]) -> T:
        failures = 0
        while True:
            self.check(url)
            try:
                return request()
            except (TypeError, ImportError):  # wrong options, or a file system is not installed
                raise
            except Exception as error:
                # fsspec reports every failed HTTP look-up as a missing file, with the cause.
                cause = (isinstance(error, FileNotFoundError) and error.__cause__) or error
                if refusal := _refusal(url, cause):
                    raise refusal from error
                if failures == self.times or isinstance(cause, ValueError):
                    raise ReadFailed(
                        f"could not read {url} in {failures + 1} attempt(s): "
                        f"{type(cause).__name__}: {cause}"
                    ) from cause
            self._pause(failures)
            failures += 1

    def again(self, path: str, read: Callable[[], Iterable[T]]) -> Iterator[T]:
        """The items of `read()`, begun anew and skipped ahead if a mounted file system falters."""
        done = failures = 0
        while True:
            try:
                for item in islice(read(), done, None):
                    yield item
                    done, failures = done + 1, 0
                return
            except OSError as error:
                if error.errno not in _PASSING_ERRORS or failures == self.times:
                    raise
            self._pause(failures)
            self.check(path)
            failures += 1

    def _pause(self, failures: int) -> None:
        self.cancelled.wait(min(_FIRST_DELAY * 2 ** min(failures, 16), _LONGEST_DELAY))

    def check(self, url: str) -> None:
        if self.cancelled.is_set():
            raise ReadFailed(f"reading {url} was cancelled")


def _refusal(url: str, error: BaseException) -> OSError | None:
    """The error to raise if the server's answer is final."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(f"{url} does not exist")
    if isinstance(error, PermissionError) or status in (401, 403) or "ACCESS_DENIED" in str(error):
        return PermissionError(f"access to {url} was denied; give credentials in storage_options")
    return None

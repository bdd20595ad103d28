"""Decides which failed reads are tried again, and after how long."""

import errno
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from itertools import islice
from typing import Any, TypeVar

from padwise._errors import escaped
from padwise._files.secrets import without_secrets
from padwise._util.pickling import MissingSecret, Pickled, PublicObject

T = TypeVar("T")

_FIRST_DELAY, _LONGEST_DELAY = 0.2, 10.0
#: Delays are this many times as long when the server throttles requests, because quotas are counted
#: by the minute.
_THROTTLE_FACTOR = 10
_LONGEST_RETRY_AFTER = 3600
#: The transient errors that NFS and FUSE mounts report while their server is unreachable.
_TRANSIENT_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)
#: The statuses from 400 to 499 that are transient. The others say that the request itself is wrong.
_TRANSIENT_STATUSES = (408, 409, 421, 423, 425, 429, 499)

_log = logging.getLogger("padwise")


class Replaced(Exception):
    """Raised when a remote file has changed. The message says what is different."""


class NotTheFile(Exception):
    """Raised when a server sends something else. The message says what, and names a remedy."""


class ReadFailed(PublicObject, OSError):  # type: ignore[misc]
    """The bytes of a file did not arrive. This does not mean that the file is damaged."""

    _pickled = Pickled("failed read", "args")

    def __str__(self) -> str:
        return escaped(super().__str__())


@dataclass(frozen=True)
class Retry:
    """How many times to retry a failed read, and an event that cancels the read and its waits."""

    times: int = 0
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, name: str, request: Callable[[], T]) -> T:
        """Returns `request()`, retrying with growing delays. Messages call the file `name`."""
        failures = 0
        while True:
            self.check(name)
            try:
                return request()
            except (TypeError, ImportError, MissingSecret):
                # The options are wrong or a file system is not installed, so a retry cannot help.
                raise
            except Exception as error:
                # fsspec reports every failed HTTP look-up as a missing file, and chains the real
                # error as its cause.
                cause = (isinstance(error, FileNotFoundError) and error.__cause__) or error
            if refusal := _refusal(name, cause):
                raise refusal from _unless_secret(cause)
            problem, asked = _described(cause), _retry_after(cause)
            if failures == self.times or _is_final(cause) or asked > _LONGEST_RETRY_AFTER:
                wait = f"; the server asks to wait {asked:,.0f} s" if asked else ""
                raise ReadFailed(
                    f"could not read {name} in {failures + 1} attempt(s): {problem}{wait}"
                ) from _unless_secret(cause)
            delay = _delay(failures) * (_THROTTLE_FACTOR if _is_throttle(cause) else 1)
            failures += 1
            self._pause(name, problem, failures, max(delay, asked))

    def again(self, name: str, read: Callable[[], Iterable[T]]) -> Iterator[T]:
        """Yields the items of `read()`, retrying after a transient error of a mounted file system.

        A retry calls `read` again, and skips the items that were already yielded.
        """
        done = failures = 0
        while True:
            try:
                for item in islice(read(), done, None):
                    yield item
                    done, failures = done + 1, 0
                return
            except OSError as error:
                if error.errno not in _TRANSIENT_ERRORS or failures == self.times:
                    raise
                problem = _described(error)
            self._pause(name, problem, failures + 1, _delay(failures))
            self.check(name)
            failures += 1

    def _pause(self, name: str, problem: str, failures: int, seconds: float) -> None:
        self.check(name)
        message = "reading %s failed (%s); retry %d of %d in %.1f s"
        _log.warning(message, name, problem, failures, self.times, seconds)
        self.cancelled.wait(seconds)

    def check(self, name: str) -> None:
        """Raises ReadFailed if the read has been cancelled."""
        if self.cancelled.is_set():
            raise ReadFailed(f"reading {name} was cancelled")


def _delay(failures: int) -> float:
    return min(_FIRST_DELAY * 2.0 ** min(failures, 16), _LONGEST_DELAY)


def _reply(error: BaseException) -> tuple[int | None, Any]:
    """Returns the HTTP status and headers of an error, or None and no headers if it has none.

    aiohttp's errors hold them directly, and the Hub's errors hold them in a response.
    """
    if type(error).__name__ == "ClientResponseError" and error.__cause__:
        return None, {}  # aiohttp makes up the status 400 for a reply that it cannot parse.
    reply = error if getattr(error, "response", None) is None else error.response  # type: ignore[attr-defined]
    status = getattr(reply, "status", None) or getattr(reply, "status_code", None)
    return status, getattr(reply, "headers", None) or {}


def _is_throttle(error: BaseException) -> bool:
    return _reply(error)[0] == 429 or "SLOW_DOWN" in str(error)


def _is_final(error: BaseException) -> bool:
    """Returns whether a retry cannot help.

    A ValueError means a bad URL or certificate, or a server that has stopped sending ranges.
    """
    return isinstance(error, ValueError)


def _retry_after(error: BaseException) -> float:
    """Returns the seconds to wait that Retry-After gives as a number or a date, or else 0."""
    value = _reply(error)[1].get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0


def _refusal(name: str, error: BaseException) -> OSError | None:
    """Returns the error to raise if the answer shows that a retry cannot help, or else None."""
    status = _reply(error)[0]
    if isinstance(error, Replaced):
        return ReadFailed(f"{name} was replaced: {error}")
    if status == 416:
        return ReadFailed(f"{name} was replaced: its size has changed; open it again")
    if isinstance(error, NotTheFile):
        return ReadFailed(f"could not read {name}: {error}")
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(f"{escaped(name)} does not exist")
    if isinstance(error, PermissionError) or status in (401, 403) or "ACCESS_DENIED" in str(error):
        return PermissionError(
            f"access to {escaped(name)} was denied; give credentials in storage_options, "
            "or sign the URL again"
        )
    if status in (407, 511):
        return PermissionError(
            f"a proxy denied access to {name} with the status {status}; give its user and password "
            "in HTTP_PROXY and HTTPS_PROXY, or list the host in NO_PROXY"
        )
    if status in (501, 505) or (status in range(400, 500) and status not in _TRANSIENT_STATUSES):
        return ReadFailed(
            f"the server refused the request for {name} with the status {status}; "
            "check the URL, its signature and storage_options"
        )
    if type(error).__name__ == "TooManyRedirects":
        return ReadFailed(
            f"{name} redirects without end; check the URL, or give credentials in storage_options"
        )
    return None


def _described(error: BaseException) -> str:
    text = without_secrets(" ".join(str(error).split()))
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def _unless_secret(error: BaseException) -> BaseException | None:
    """Returns `error` for use as a cause, or None if its traceback would show a secret.

    Python prints a cause with the traceback, including any URL that the cause names.
    """
    printed = "".join(traceback.format_exception(error))
    return error if without_secrets(printed) == printed else None

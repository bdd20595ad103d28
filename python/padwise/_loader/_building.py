"""Builds a pass's batches, in the caller or ahead of it."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from padwise._loader._schedules import Job, JobGroups
from padwise._util._threads import Prefetcher, ThreadGroup

# Passing a batch between threads costs more than a Collator needs to build a small one, so those
# are passed in bundles. A bundle ends at whichever limit comes first.
_BUNDLE_SECONDS = 0.0004
_BUNDLE_BATCHES = 16

Built = tuple[Any, Job]


def in_caller(groups: JobGroups, build: Callable[[Job], Any]) -> Iterator[Built]:
    return ((build(job), job) for jobs in groups for job in jobs)


def ahead(
    threads: ThreadGroup,
    groups: JobGroups,
    build: Callable[[Job], Any],
    prefetch: int,
    bundled: bool,
) -> Iterator[Built]:
    bundles = _bundles(groups, build, _BUNDLE_BATCHES if bundled else 1)
    for bundle in Prefetcher[list[Built]](threads, bundles, limit=prefetch):
        bundle.reverse()
        while bundle:
            yield bundle.pop()  # so that its memory can be reused as soon as the user drops it


def _bundles(
    groups: JobGroups, build: Callable[[Job], Any], most: int
) -> Generator[list[Built], None, None]:
    for jobs in groups:
        while True:
            bundle: list[Built] = []
            deadline = time.perf_counter() + _BUNDLE_SECONDS
            try:
                for job in jobs:
                    bundle.append((build(job), job))
                    if len(bundle) == most or time.perf_counter() > deadline:
                        break
            except Exception:
                yield bundle  # the batches before a bad one are good
                raise
            if not bundle:
                break
            yield bundle

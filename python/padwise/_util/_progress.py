"""A progress bar over record batches."""

from collections.abc import Generator, Iterable, Sized
from typing import TypeVar

T = TypeVar("T", bound=Sized)


def with_progress(
    batches: Iterable[T], label: str, rows: int | None, is_shown: bool = True
) -> Generator[T, None, None]:
    if not is_shown:
        yield from batches
        return
    from tqdm.auto import tqdm

    with tqdm(total=rows, desc=label, unit=" rows", unit_scale=True) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))

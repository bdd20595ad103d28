"""The map-style dataset."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, SupportsIndex, Unpack, overload

import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike

from padwise import _files, _native, _save, _text
from padwise._data import cache, repeats
from padwise._data.classes import class_encoded, stratified
from padwise._data.inputs import open_columns, open_files, open_source
from padwise._data.map import Function, MapOptions, mapped_batches
from padwise._data.mix_report import MixReport
from padwise._data.pack import pack_view
from padwise._data.packs import Overflow, PackOptions, PackReport, Strategy
from padwise._data.project import projected, with_part
from padwise._data.rows import as_noted, row_pool
from padwise._data.selection import check_names, count_test_rows, refuse_many, true_positions
from padwise._data.source_view import SourceView
from padwise._data.tokenize import tokenize_view
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.choosing import columns_to_read, require_columns
from padwise._schema.notes import own_metadata
from padwise._schema.roles import named_or_main
from padwise._util import Integers, arguments
from padwise._util.cached import cached_property
from padwise._util.pickling import Pickled, PublicObject
from padwise._util.threads import thread_count


class Dataset(PublicObject):
    """A map-style dataset of Arrow data, which a `DataLoader` reads without building Python rows.

    Args:
        source: A `datasets.Dataset` or `DatasetDict`, an Arrow table, a pandas or polars frame,
            a dict of columns, a path, glob or URL, or a list of these to join end to end.
        columns: The columns to read. By default, all.
        split: The split to read, where the source has several.
        cache_dir: A folder for files that cannot be memory-mapped as they are. Each is decoded
            into this folder once. Without a folder, such files are decoded into memory.
        storage_options: Credentials and settings for URLs.
        read_options: How to read the files, as a dict in which each key turns a guess off:
            `format`; for CSV `delimiter`, `column_names`, `skip_rows`, `quoting` and
            `column_types`; for text `sample_by` and `keep_linebreaks`; for both `encoding`.

    Example:
        >>> data = padwise.Dataset({"input_ids": [[5, 6, 7], [8], [9, 10]], "label": [0, 1, 1]})
        >>> data[1]
        {'input_ids': [8], 'label': 1}
        >>> data.filter(data.lengths() <= 2).remove_columns("label").shuffle(seed=0)
        padwise.Dataset(2 rows, columns=['input_ids'])
    """

    __module__ = "padwise"
    _pickled = Pickled("dataset", "_view", "_cache_dir", "_report")

    _cache_dir: str | None = None
    _report: PackReport | MixReport | None = None

    def __init__(
        self,
        source: Any,
        *,
        columns: Iterable[str] | None = None,
        split: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        read_options: Mapping[str, Any] | None = None,
    ) -> None:
        names = None if columns is None else arguments.column_names("columns", columns)
        inherited = source._cache_dir if isinstance(source, Dataset) else None
        self._cache_dir = cache.folder(cache_dir) or inherited
        self._view = open_source(
            with_views(source),
            names,
            split,
            self._cache_dir,
            _files.ReadOptions.checked(read_options),
            storage_options,
        )
        self._report = getattr(source, "report", None) if isinstance(source, Dataset) else None

    @classmethod
    def from_tokens(
        cls,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        dtype: DTypeLike | None = None,
        separator: int | None = None,
        length: int | None = None,
    ) -> Self:
        """Memory-maps flat files of token ids (raw, llm.c or NumPy) as the column `input_ids`.

        Args:
            path: A local file, folder or glob, or a list of these. No row spans two files.
            dtype: The type of the ids, such as "uint16". Only a file without a header needs it.
            separator: A token id that ends a row. It stays in the row as its last token.
            length: The number of tokens after which a row ends.

        Example:
            >>> import numpy as np
            >>> np.array([5, 6, 0, 7, 0], np.uint16).tofile("train.bin")
            >>> list(padwise.Dataset.from_tokens("train.bin", dtype="uint16", separator=0))
            [{'input_ids': [5, 6, 0]}, {'input_ids': [7, 0]}]
        """
        paths = [path] if isinstance(path, str | os.PathLike) else list(path)
        files = _files.find_tokens(paths, _files.TokenLayout.checked(dtype, separator, length))
        return cls._of(open_files(files, None, None))

    @classmethod
    def _of(cls, view: View, cache_dir: str | None = None) -> Self:
        dataset = cls.__new__(cls)
        dataset._view, dataset._cache_dir = view, cache_dir
        return dataset

    def _derive(self, view: View) -> Self:
        """Wraps a view that was derived from this dataset's, and keeps the report of the whole."""
        dataset = self._of(view, self._cache_dir)
        dataset._report = getattr(self, "report", None)
        return dataset

    @cached_property
    def _row_pool(self) -> _native.HandlePool:
        return row_pool(self._view)

    def __len__(self) -> int:
        return len(self._view)

    @overload
    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: str) -> pa.ChunkedArray: ...
    def __getitem__(self, index: SupportsIndex | str) -> Any:
        """Returns a row as a dict of Python values or, given a name, a column as Arrow data."""
        if isinstance(index, str):
            return self._view.chunked(self._known_one(index))
        refuse_many(index, len(self))
        return as_noted(self._view.row(index), self._noted_schema)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self._view.batches(1 << 20):
            for row in batch.to_pylist():
                yield as_noted(row, self._noted_schema)

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Mapping[str, Any]]:
        """Returns light rows, which act as dicts but read a value only when it is asked for.

        A `Collator` reads their Arrow data directly, without building Python values.
        """
        return self._row_pool.handles(indices)

    @cached_property
    def _noted_schema(self) -> pa.Schema | None:
        return self.schema if own_metadata(self.schema) else None

    def __repr__(self) -> str:
        return f"padwise.Dataset({len(self):,} rows, columns={self.column_names})"

    @property
    def column_names(self) -> list[str]:
        return list(self._view.fields)

    @property
    def schema(self) -> pa.Schema:
        return self._view.schema

    @property
    def report(self) -> Any:
        """The `PackReport` or the `MixReport` of the call that made this dataset."""
        report = self._view.packs.report if self._view.packs else self._report
        if report is None:
            raise AttributeError("only a dataset that pack() or mix() made has a report")
        return report

    def lengths(self, column: str | None = None) -> Integers:
        """Returns the length of each row's list in `column`.

        The default column is `input_ids` or, if there is none, the first token column.
        """
        chosen = named_or_main(self._view.columns, column)
        if column is None and chosen.token_depth:
            raise DataError(
                f"column {chosen.name!r} holds lists of lists, so its lengths do not count tokens; "
                f"lengths({chosen.name!r}) counts the lists in each row. If each row has just one, "
                "tokenize without return_tensors"
            )
        return self._view.lengths(chosen.leaf)

    def select(self, indices: Iterable[SupportsIndex]) -> Self:
        """Returns a view of the rows at `indices`, in that order."""
        return self._derive(self._view.select(indices))

    def shuffle(self, seed: int) -> Self:
        """Returns a view in a random order, which depends only on `seed` and the number of rows."""
        return self._derive(self._view.shuffled(arguments.random_seed(seed)))

    def shard(self, num_shards: int, index: int) -> Self:
        """Returns a view of part `index` out of `num_shards` contiguous parts.

        If the rows do not divide evenly, the first parts get one more. For example, 10 rows in 3
        shards give 4, 3 and 3 rows.
        """
        index, num_shards = arguments.shard(num_shards, index)
        rows, extra = divmod(len(self), num_shards)
        start = index * rows + min(index, extra)
        return self.select(range(start, start + rows + (index < extra)))

    def filter(self, mask: ArrayLike) -> Self:
        """Returns a view of the rows where `mask` is true, as in `d.filter(d.lengths() <= 512)`."""
        return self._derive(self._view.reordered(true_positions(mask, len(self))))

    def train_test_split(
        self, test_size: float, seed: int = 0, *, stratify_by_column: str | None = None
    ) -> dict[str, Self]:
        """Splits the rows at random, and returns two views under the keys "train" and "test".

        `test_size` is a fraction of the rows if it is a float, and a number of rows if it is an
        integer. With `stratify_by_column`, each class of that column is split in that proportion.
        """
        count, shuffled = count_test_rows(test_size, len(self)), self.shuffle(seed)
        sides: Sequence[Iterable[int]] = range(count, len(self)), range(count)
        if stratify_by_column is not None:
            sides = stratified(shuffled._view, self._known_one(stratify_by_column), count)
        train, test = map(shuffled.select, sides)
        repeats.check_apart(train._view, test._view)
        return {"train": train, "test": test}

    def select_columns(self, names: str | Iterable[str]) -> Self:
        """Returns a view of the columns `names`, in that order."""
        return self._projected(
            {name: name for name in columns_to_read(self.schema, self._known(names))}
        )

    def remove_columns(self, names: str | Iterable[str]) -> Self:
        """Returns a view without the columns `names`."""
        removed = set(self._known(names))
        return self._projected({name: name for name in self.column_names if name not in removed})

    def rename_columns(self, mapping: Mapping[str, str]) -> Self:
        """Returns a view with renamed columns. `mapping` has the form `{"old": "new"}`."""
        if not isinstance(mapping, Mapping):
            raise TypeError(f"pass a dict such as {{'old': 'new'}}, not {mapping!r}")
        self._known(mapping)
        return self._projected({name: mapping.get(name, name) for name in self.column_names})

    def add_column(self, name: str, values: Any) -> Self:
        """Returns a view with one more column. `values` is Arrow data, an array or a list."""
        check_names([*self.column_names, name])
        column = open_columns({name: values})
        if len(column) != len(self):
            raise ValueError(f"there are {len(column):,} values for {len(self):,} rows")
        return self._derive(with_part(self._view, column))

    def class_encode_column(self, name: str) -> Self:
        """Returns a view in which the column `name` holds the numbers of its classes.

        The classes are the column's distinct values, sorted as text. They become a `ClassLabel` of
        `datasets`, which `save` keeps. A null stays one, and a column of lists stays one of lists.

        Args:
            name: The column.

        Example:
            >>> data = padwise.Dataset({"label": ["pos", "neg", "pos"]})
            >>> data.class_encode_column("label")["label"].to_pylist()
            [1, 0, 1]
        """
        return self._derive(class_encoded(repeats.marked(self._view), self._known_one(name)))

    def map_batches(
        self,
        function: Function,
        *,
        batch_size: int = 1000,
        num_threads: int = 1,
        path: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Returns a dataset of what `function` makes of the rows, in order.

        Args:
            function: Takes a `pyarrow.RecordBatch`, and returns Arrow data or a mapping of columns
                with any number of rows. Only the columns that it returns are kept.
            batch_size: The most rows that `function` gets at once.
            num_threads: How many calls of `function` may run at once.
            path: A new folder in which the result is saved, and from which it is memory-mapped. By
                default, the result is held in memory.

        Example:
            >>> import pyarrow.compute as pc
            >>> data = padwise.Dataset({"text": [" Hello ", "world"]})
            >>> list(data.map_batches(lambda batch: {"text": pc.utf8_trim(batch["text"], " ")}))
            [{'text': 'Hello'}, {'text': 'world'}]
        """
        options = MapOptions.checked(function, batch_size, num_threads)
        batches = mapped_batches(repeats.marked(self._view), options)
        if path is None:
            return self._of(SourceView.of_batches(list(batches)), self._cache_dir)
        folder = _save.prepare_new(path, pa.schema([]))
        rows = _save.Savable(lambda start: _save.counted_from(start, batches))
        _save.save(rows, folder, _save.SaveOptions(progress=False))
        return self._of(open_source(folder, None, None), self._cache_dir)

    def _known_one(self, name: str) -> str:
        if not isinstance(name, str):
            raise TypeError(f"pass the name of one column, not {name!r}")
        return self._known(name)[0]

    def _known(self, names: str | Iterable[str]) -> list[str]:
        return require_columns(self.column_names, arguments.column_names("names", names))

    def _projected(self, names: dict[str, str]) -> Self:
        check_names(list(names.values()))
        return self._derive(projected(self._view, names))

    def tokenize(
        self,
        tokenizer: Any,
        column: str = "text",
        *,
        num_threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        progress: bool = True,
        **options: Unpack[_text.TextKeywords],
    ) -> Self:
        """Returns a dataset with the text replaced by exactly the `input_ids` of the tokenizer.

        Args:
            tokenizer: A `transformers` tokenizer, or a `tokenizers.Tokenizer`.
            column: The column that holds the texts, or lists of texts.
            num_threads: The number of threads. By default, one for each core the process may use.
            cache_dir: A folder to keep the result in, and to take it from the next time. By
                default the dataset's own. Without one, the result is held in memory.
            progress: Whether to show a progress bar.
            options: Any of these keywords.
                pair: A column of second texts. Adds `token_type_ids` if the model takes them.
                completion: A column to append, with the end-of-text token. Adds `completion_mask`.
                target: A column of texts for an encoder-decoder to write. Adds them as `labels`.
                is_split_into_words: True takes each row as a list of words. Adds `word_ids`.
                word_labels: A column with an integer for each word. Adds `labels`, which has it
                    on the word's first token, and -100 elsewhere.
                prefix: A string to put before the names of the new columns.
                max_length: The most tokens in a row. Longer ones are truncated.
                max_target_length: The most tokens in a target. By default, `max_length`.
                add_special_tokens: False leaves out the tokens that go around each text.
                keep_text: True keeps the text beside its ids.

        Example:
            >>> from transformers import AutoTokenizer
            >>> tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
            >>> padwise.Dataset({"text": ["Hello world"]}).tokenize(tokenizer)[0]
            {'input_ids': [15496, 995]}
        """
        task = _text.text_task(tokenizer, column, options)
        return self._tokenized(task, num_threads, cache_dir, progress)

    def tokenize_chat(
        self,
        tokenizer: Any,
        column: str = "messages",
        *,
        num_threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        progress: bool = True,
        **options: Unpack[_text.ChatKeywords],
    ) -> Self:
        """Tokenizes chats to the ids that `apply_chat_template` gives, and adds `assistant_masks`.

        The arguments that are not listed here are those of `tokenize`.

        Args:
            column: The column that holds each chat as a list of messages. Without a column
                "messages", the default is "conversations".
            options: `max_length`, `prefix` and `keep_text` as in `tokenize`, and these keywords.
                tools: A column with each chat's tools, by default "tools". Or a list of tools for
                    all rows, or False for none.
                completion: A column of the messages that follow. They are marked by
                    `completion_mask`, which replaces `assistant_masks`.
                chat_template: A template, or the name of one, in place of the tokenizer's own.
                chat_template_kwargs: Variables for the template. A column of that name overrides
                    them for its row. `date_string` pins the date.
                add_generation_prompt: End each row in the prompt for an answer, and add no mask.

        Example:
            >>> from transformers import AutoTokenizer
            >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
            >>> padwise.Dataset({"messages": [chat]}).tokenize_chat(tokenizer).column_names
            ['input_ids', 'assistant_masks']
        """
        task = _text.chat_task(tokenizer, column, options)
        return self._tokenized(task, num_threads, cache_dir, progress)

    def _tokenized(
        self,
        task: _text.Task,
        num_threads: int | None,
        cache_dir: str | os.PathLike[str] | None,
        progress: bool,
    ) -> Self:
        threads = thread_count(num_threads)
        folder = cache.folder(cache_dir) or self._cache_dir
        arguments.flag("progress", progress)
        return self._of(
            tokenize_view(repeats.marked(self._view), task, threads, folder, progress), folder
        )

    def pack(
        self,
        length: int,
        *,
        strategy: Strategy = "best_fit",
        overflow: Overflow = "error",
        separator: int | None = None,
        boundaries: bool | None = None,
        drop_last: bool = False,
        seed: int = 0,
    ) -> Self:
        """Returns a view whose rows are packs of up to `length` tokens.

        The `report` of the result says how full the packs are, and how many tokens were dropped.

        Args:
            length: The most tokens in a pack.
            strategy: "best_fit" keeps documents whole. "concat" joins them in order and cuts.
            overflow: What "best_fit" does with a document longer than `length`: "error",
                "split", "truncate" or "drop".
            separator: A token to append to each document.
            boundaries: Whether to add `seq_lengths`. By default, only for "best_fit".
            drop_last: Whether "concat" drops the last pack if it is short.
            seed: Decides which documents share a pack under "best_fit", and the order of the packs.

        Example:
            >>> list(padwise.Dataset({"input_ids": [[5], [6, 7, 8]]}).pack(4))
            [{'input_ids': [6, 7, 8, 5], 'seq_lengths': [3, 1]}]
        """
        options = PackOptions(length, strategy, overflow, separator, boundaries, drop_last, seed)
        packed = self._of(pack_view(self._view, options), self._cache_dir)
        packed._report = self._report  # A Loader asks whether a mix left rows unused.
        return packed

    def to_arrow(self) -> pa.Table:
        """Returns a copy of the rows of this view as an Arrow table."""
        view = repeats.marked(self._view)
        return pa.Table.from_batches(view.batches(), view.schema)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        view = repeats.marked(self._view)
        reader = pa.RecordBatchReader.from_batches(view.schema, view.batches())
        return reader.__arrow_c_stream__(requested_schema)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: Literal["arrow", "parquet", "megatron"] = "arrow",
        max_shard_size: int | str = "500MB",
        num_shards: int | None = None,
        overwrite: bool = False,
        progress: bool = True,
        resume: bool = False,
    ) -> None:
        """Writes the rows of this view to a folder, which appears whole or not at all.

        Args:
            path: The folder.
            format: "arrow" for `datasets.load_from_disk`, "parquet", or "megatron" for the main
                column as `data.bin` and `data.idx`.
            max_shard_size: The size at which a new file is started.
            num_shards: The number of files, in place of `max_shard_size`.
            overwrite: Whether to replace a dataset that is saved at `path`.
            progress: Whether to show a progress bar.
            resume: Whether to keep the finished shards if the save fails or is killed, and to go
                on from those that the same call has left.

        Example:
            >>> padwise.Dataset({"input_ids": [[5, 6], [7]]}).save("saved")
            >>> padwise.Dataset("saved")
            padwise.Dataset(2 rows, columns=['input_ids'])
        """
        options = _save.SaveOptions(format, max_shard_size, num_shards, overwrite, progress, resume)
        _save.save(cache.savable(repeats.marked(self._view)), path, options)


def view_of(dataset: Dataset) -> View:
    return dataset._view


def with_views(data: Any) -> Any:
    """Replaces a `Dataset` with its view, whether it is `data` itself or an item of a list."""
    if isinstance(data, list | tuple):
        return [item._view if isinstance(item, Dataset) else item for item in data]
    return data._view if isinstance(data, Dataset) else data

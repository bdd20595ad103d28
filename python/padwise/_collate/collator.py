"""`Collator` and `pad_batch`, which find the recipe for some rows and run it in the core."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias, Unpack

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._collate import checks, trainers
from padwise._collate.batch import Batch
from padwise._collate.builder import Builder
from padwise._collate.cost import TokenCosts, column_cost
from padwise._collate.masking import MaskedLM, Seeds
from padwise._collate.options import Keywords, resolve_options
from padwise._collate.recipe import NO_EVIDENCE, Evidence, Recipe
from padwise._collate.remedies import remedy_for
from padwise._collate.rules import Rules
from padwise._data.dataset import with_views
from padwise._data.inputs import (
    ArrowArrayExportable,
    ArrowStreamExportable,
    arrow_batches,
    is_polars_frame,
    open_batch,
)
from padwise._data.source import is_read_as_stored
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._errors import DataError, RowError
from padwise._models.door import guard_models
from padwise._schema.names import SEQ_LENGTHS
from padwise._schema.roles import Column, main_column, named_or_main
from padwise._util import Integers
from padwise._util.cached import cached_property
from padwise._util.messages import Warnings
from padwise._util.pickling import Pickled, PublicObject

Data: TypeAlias = (
    ArrowArrayExportable | ArrowStreamExportable | Mapping[str, Any] | Sequence[Any] | Any
)

#: A program usually has few collators and schemas. These limits only keep the caches from growing
#: when a caller makes new ones endlessly.
_MAX_RECIPES = 256
_MAX_PREPARED = 32
_MAX_KNOWN = 8
_SIMPLE_TYPES = frozenset({bool, int, str, type(None)})
_recipes: dict[object, Recipe] = {}


class Collator(PublicObject):
    """A picklable `collate_fn` that pads Arrow data, light rows or Python rows.

    Args:
        tokenizer: Gives the pad id, the two sides and the length to truncate to. It is read once.
            Without it, ids that `tokenize` made bring their own pad id and sides.
        columns: The columns to read. By default, all. `seq_lengths` comes along with its ids.
        roles: `{column: role}`, for columns whose name does not imply a role. A role is "tokens",
            "labels", "per_token", "features" or "concat".
        pad_value: The pad id, or `{column: value}`. By default the tokenizer's, else 0.
        padding: "longest", the default, or "max_length".
        max_length: One number, or `{column: number}`. Without `truncation`, a longer row raises.
        truncation: Cut rows to `max_length`, or to the tokenizer's `model_max_length`.
        keep_special_tokens: False lets truncation cut the tokens around a text, such as `[SEP]`.
        padding_side: "left" or "right". By default the tokenizer's, else "right".
        truncation_side: The end that is cut, "left" or "right". By default the tokenizer's, else
            "right".
        pad_to_multiple_of: Round the width up to a multiple of this.
        dtype: The type of integers: "int64", the default, or "int32".
        float_dtype: The type of floats: "float32", the default, or "float64".
        mask_dtype: The type of masks: "int64", the default, "int32" or "bool".
        mask_names: `{column: name}` names a column's mask, and `{column: None}` drops it.
        stack: List columns to stack unpadded. Their rows must be equally long.
        nulls: "raise", the default, or "pad" to treat nulls as padding.
        objective: "causal" or a `MaskedLM`. Either adds `labels`.
        padding_free: Join all rows into one, of shape `[1, T]`.
        pack_rows: Pack the rows into fewer rows, as wide as the padded batch would have been.
        return_position_ids: Add `position_ids`, which number the real tokens.
        position_ids_start: The first position. By default 0. RoBERTa's kin need it to be given.
        return_flash_attn_kwargs: False leaves `cu_seq_lens_*` and `max_length_*` out of packs.
        return_seq_idx: False leaves `seq_idx` out of packs.
        return_tensors: "pt", the default, or "np" for NumPy arrays.
        max_bytes: A larger batch is refused. By default, 4 GiB.

    Example:
        >>> collate = padwise.Collator(objective="causal", pad_to_multiple_of=4)
        >>> batch = collate([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
        >>> batch["input_ids"].tolist()
        [[5, 6, 7, 0], [8, 9, 0, 0]]
        >>> batch["labels"].tolist()
        [[5, 6, 7, -100], [8, 9, -100, -100]]
    """

    __module__ = "padwise"
    _pickled = Pickled("collator", "tokenizer", "_options", "_seeds")

    #: Whether the seed for masking depends on the rank, so that ranks draw different masks.
    _masks_by_rank = True
    #: Whether the schema of a record batch is enough to choose its recipe.
    _knows_by_schema = True

    def __init__(self, tokenizer: Any = None, **options: Unpack[Keywords]) -> None:
        self.tokenizer = tokenizer
        self._options = resolve_options(tokenizer, options)
        objective = self._options.objective
        self._seeds = Seeds(objective.seed) if isinstance(objective, MaskedLM) else None
        if self._options.shares_rows:
            # Its batches may reach this process from a worker, in a container of the user's.
            guard_models()

    def __call__(self, data: Data) -> Batch:
        if (unpacked := _native.unpack(data)) is not None:
            view, indices = unpacked
            return self._run(view, indices)
        return self._run_on(data, None)

    @cached_property
    def _token(self) -> object:
        """Returns the object that stands for this collator as a key in caches.

        It hashes faster than the options do and, unlike `id(self)`, is never reused.
        """
        return object()

    @cached_property
    def _known(self) -> list[_native.KnownSchema]:
        """Returns the recent schemas whose record batches the core can collate without a view."""
        return []

    @cached_property
    def _warnings(self) -> Warnings:
        return Warnings()

    def _run_on(self, data: Any, indices: Iterable[SupportsIndex] | None) -> Batch:
        """Collates the rows `indices` of `data`, or all of its rows if `indices` is None."""
        seed = self._seeds.draw(self._masks_by_rank) if self._seeds else 0
        columns = self._options.columns
        is_arrow = type(data) in (pa.RecordBatch, pa.Table) or is_polars_frame(data)
        if not (is_arrow and self._knows_by_schema):
            view = open_batch(with_views(data), columns)
            return self._run(view, _positions(view, indices), seed)
        if indices is not None and isinstance(indices, Iterator):
            # The indices are read a second time if `collate_known` gives up.
            indices = list(indices)
        # The core validates a record batch itself, so one can be passed on as it is.
        is_ready = type(data) is pa.RecordBatch and columns is None
        chunks = [data] if is_ready else self._chunks(data)
        if made := _native.collate_known(self._known, chunks, indices, seed):
            batch, findings, recipe = made
            if findings is None and recipe.assembly is None:
                return batch  # type: ignore[no-any-return]
            return self._finished(batch, findings, recipe, None, ())
        # The schema is new, or the data is empty or faulty. Collating through a view finds the
        # recipe, or raises an error that names the row.
        view = SourceView.of_batches(self._chunks(data) if is_ready else chunks)
        batch = self._run(view, _positions(view, indices), seed)
        self._learn(chunks[0], self._prepare(view)[2])
        return batch

    def _chunks(self, data: Any) -> list[pa.RecordBatch]:
        return arrow_batches(data, self._options.columns)

    def _learn(self, chunk: pa.RecordBatch, recipe: Recipe) -> None:
        """Remembers the recipe for the schema of `chunk`, if the core can run it without a view."""
        if known := _known_schema(chunk, recipe):
            others = (schema for schema in self._known[: _MAX_KNOWN - 1] if schema != known)
            self._known = [known, *others]

    def _run(self, view: View, indices: Iterable[Any], seed: int | None = None) -> Batch:
        """Collates the rows `indices` of `view`.

        The schema does not show everything. If the core finds that a column lacks the lengths of
        its ids, or that stored positions restart, the batch is made again with a recipe for that.
        """
        native, columns, recipe = view.prepared.get(self._token) or self._prepare(view)
        if seed is None:
            seed = self._seeds.draw(self._masks_by_rank) if self._seeds else 0
        evidence = NO_EVIDENCE
        while True:
            try:
                batch, findings = view.native.collate(native, columns, indices, seed)
                break
            except RowError as error:
                if (learned := recipe.learn(error, evidence)) is None:
                    remedy = remedy_for(error, recipe.columns, view)
                    raise error.named(view.describe, remedy) from None
                evidence = learned
            native, columns, recipe = self._prepare(view, evidence)
        if evidence is not NO_EVIDENCE:
            checks.check_misfits(
                evidence.misfits - dict(self._options.pad_values).keys(), recipe, view
            )
        if findings is None and recipe.assembly is None:
            return batch  # type: ignore[no-any-return]
        return self._finished(batch, findings, recipe, view, indices)

    def _finished(
        self, batch: Any, findings: list[int] | None, recipe: Recipe, view: Any, indices: Any
    ) -> Batch:
        """Raises or warns for each check in `findings`, and returns the assembled batch."""
        found = [recipe.findings[number] for number in findings or ()]
        for finding in sorted(found, key=lambda finding: finding.is_waste):
            if not finding.is_waste:
                raise DataError(finding.message)
            self._warnings.once(finding.message)
        if recipe.assembly is not None:
            batch = recipe.assembly.batch(batch, view, indices, self._warnings)
        return batch  # type: ignore[no-any-return]

    def _prepare(self, view: View, evidence: Evidence = NO_EVIDENCE) -> tuple[Any, ...]:
        """Returns the core's recipe, its column handles and the `Recipe`, cached on `view`."""
        key = self._token if evidence is NO_EVIDENCE else (self._token, evidence)
        if (prepared := view.prepared.get(key)) is None:
            recipe = self._recipe(view, evidence)
            trainers.check_versions(recipe)
            trainers.check_trainer(self, recipe, view)
            if len(view.prepared) >= _MAX_PREPARED:
                view.prepared.clear()
            columns = tuple(map(view.stored, recipe.leaves))
            view.prepared[key] = prepared = recipe.native, columns, recipe
        return prepared

    def _recipe(self, view: View, evidence: Evidence = NO_EVIDENCE) -> Recipe:
        """Returns the recipe for `view`, from a cache that is keyed by options and schema.

        Streams and Python rows make a new view for each batch, but rarely a new schema.
        """
        packing = view.packs is None, tuple(view.packed.values())
        key = self._recipe_key(view), view.schema.serialize().to_pybytes(), packing, evidence
        if (recipe := _recipes.get(key)) is None:
            if len(_recipes) >= _MAX_RECIPES:
                _recipes.clear()
            recipe = _recipes[key] = self._build(view, evidence).finish()
        return recipe

    def _costs(self, view: View, names: Sequence[str] | None) -> TokenCosts:
        """Returns the token costs of the columns `names`, or of the main column for None."""
        recipe = self._recipe(view)
        if names is None:
            return [recipe.cost(view, self._main_column(view, recipe))]
        read = {column.key: column for column in recipe.columns} or view.columns
        return [recipe.cost(view, named_or_main(read, name)) for name in names]

    # Converted collators override the methods below to apply their own rules.

    def _cost_options(self) -> dict[str, Any]:
        """Returns the options that decide `_costs`, as a stream's saved state records them."""
        options = self._options
        is_limited = options.truncation or options.to_max_length
        return {
            "columns": options.columns and list(options.columns),
            "roles": dict(options.roles) | dict.fromkeys(options.stack, "stacked"),
            "max_length": [options.max_length, dict(options.max_lengths)] if is_limited else None,
            "to_max_length": options.to_max_length,
            "multiple": options.pad_to_multiple_of or 1,
            "joined": options.padding_free,
        }

    def _build(self, view: View, evidence: Evidence) -> Builder:
        return Rules(self._options, view, evidence).build()

    def _recipe_key(self, view: View) -> Hashable:
        """Returns what the recipe depends on besides the schema, as a key for the cache."""
        return self._options

    def _main_column(self, view: View, recipe: Recipe) -> Column:
        columns = {column.key: column for column in recipe.columns}
        if not any(column.role == "tokens" for column in columns.values()):
            # Given all the columns, `main_column` can say in its error what is wrong.
            columns = Rules(self._options, view).columns
        return main_column(columns)


def token_costs(collate_fn: object, view: View, names: Sequence[str] | None) -> TokenCosts:
    """Returns the token costs of the columns `names`, or of the main column for None."""
    if isinstance(collate_fn, Collator):
        return collate_fn._costs(view, names)
    if names is None:
        return [column_cost(view, main_column(view.columns))]
    return [column_cost(view, named_or_main(view.columns, name)) for name in names]


def token_columns(collate_fn: object, view: View) -> list[str] | None:
    """Returns the names of the columns of tokens in a batch, or None if it has only its main one.

    Labels count if they are a text of their own, as in translation. A list of integers that is only
    guessed to hold tokens is left out if it has the lengths of a known text, as its tags would.
    """
    columns = (
        collate_fn._recipe(view).columns
        if isinstance(collate_fn, Collator)
        else view.columns.values()
    )
    padded = [
        column
        for column in columns
        if column.role in ("tokens", "labels") and column.name != SEQ_LENGTHS
    ]
    if len(padded) < 2:
        return None
    texts = [column for column in padded if column.is_text]
    tokens = [column for column in padded if column.role == "tokens"]

    def is_tags(column: Column) -> bool:
        owners = tokens if column.role == "labels" else texts
        return not column.is_text and any(
            np.array_equal(view.lengths(column.leaf), view.lengths(ids.leaf)) for ids in owners
        )

    return [column.name for column in padded if not (is_tags(column) or is_multi_hot(view, column))]


def is_multi_hot(view: View, column: Column) -> bool:
    """Returns whether labels seem to be classes: equally long, and all 0 or 1 in the first row."""
    if column.role != "labels" or column.leaf.depth != 1 or not len(view):
        return False
    lengths = view.lengths(column.leaf)
    first = view.array(column.leaf.path[0], [0]) if len(column.leaf.path) == 1 else None
    is_bits = first is not None and set(first[0].as_py() or ()) <= {0, 1}
    return is_bits and bool((lengths == lengths[0]).all())


def _positions(view: View, indices: Iterable[SupportsIndex] | None) -> Integers:
    return np.arange(len(view)) if indices is None else view.positions(indices)


def pad_batch(
    data: Data, indices: Iterable[SupportsIndex] | None = None, **options: Unpack[Keywords]
) -> Batch:
    """Pads one batch. To take many batches from one large table, wrap it in a `Dataset` first.

    Args:
        data: Arrow data, a frame, a `Dataset`, a dict of columns or a list of rows.
        indices: The rows to take. By default, all.
        options: The keyword arguments of `Collator`.

    Example:
        >>> import pyarrow as pa
        >>> rows = pa.record_batch({"input_ids": [[5, 6, 7], [8]]})
        >>> padwise.pad_batch(rows, padding_side="left")["input_ids"].tolist()
        [[5, 6, 7], [0, 0, 8]]
    """
    is_simple = not options or _SIMPLE_TYPES.issuperset(map(type, options.values()))
    collator = (_cached_collator if is_simple else Collator)(**options)
    # Callers share a cached collator, so a warning given to one must not silence it for the next.
    # Python itself drops the repeats of a warning that come from the same line.
    collator._warnings.given.clear()
    may_be_light_rows = indices is None and isinstance(data, list)
    return collator(data) if may_be_light_rows else collator._run_on(data, indices)


_cached_collator: Callable[..., Collator] = functools.lru_cache(maxsize=32, typed=True)(Collator)


def _known_schema(batch: pa.RecordBatch, recipe: Recipe) -> _native.KnownSchema | None:
    """Returns what the core needs to apply `recipe` to other batches of this batch's schema.

    Returns None if `recipe`, which was made for `batch`, needs Python to read any column.
    """
    entries = recipe.assembly.entries.values() if recipe.assembly else ()
    if not all(entry is None or isinstance(entry, bool) for entry in entries):
        return None
    schema = batch.schema
    for leaf in recipe.leaves:
        if len(leaf.path) > 1 or not is_read_as_stored(schema.field(leaf.name).type, leaf):
            return None
    columns = [(leaf.name, schema.get_field_index(leaf.name)) for leaf in recipe.leaves]
    return _native.KnownSchema.of(batch, recipe.native, columns, recipe)

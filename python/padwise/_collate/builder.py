"""Builds recipes. `Collator` and the converted collators use it, each with its own rules."""

import importlib
from collections.abc import Callable, Sequence

from padwise import _native
from padwise._collate.batch import Batch
from padwise._collate.masking import MaskedLM
from padwise._collate.options import CollateOptions
from padwise._collate.recipe import Assembly, BatchEntry, Evidence, Finding, Recipe
from padwise._collate.spec import Copy, GroupSpec, Padding, Segment, Words
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.names import CU_SEQ_LENS, LABELS, MAX_LENGTHS, POSITION_IDS, SEQ_IDX, USE_CACHE
from padwise._schema.roles import Axis, Column, axes_below
from padwise._schema.types import Leaf, Path


class Builder:
    """Collects the groups, columns and batch keys of a recipe, until `finish` returns it."""

    def __init__(self, view: View, options: CollateOptions, evidence: Evidence) -> None:
        self.evidence = evidence
        self.options, self.packs, self.packed = options, view.packs, view.packed
        self.assembly = Assembly({})
        #: These three become the `Recipe` attributes of the same names.
        self.columns: list[Column] = []
        self.tentative: set[str] = set()
        self.may_restart: str | None = None
        self._leaves: dict[Path, Leaf] = {}
        self._groups: list[Group] = []
        self._parents: set[Path] = set()

    def group(self, padding: Padding | None) -> "Group":
        """Adds and returns a group, which is a set of inputs that share a grid.

        Without `padding`, the group's rows are stacked as they are.
        """
        self._groups.append(Group(self, len(self._groups), padding))
        return self._groups[-1]

    def column(self, leaf: Leaf) -> int:
        """Returns the number by which the core knows `leaf`, assigning one on first use."""
        self._leaves.setdefault(leaf.path, leaf)
        return list(self._leaves).index(leaf.path)

    def entry(self, key: Path, value: BatchEntry) -> None:
        """Adds a key to the batch."""
        entries = self.assembly.entries
        if key in entries or key in self._parents or key[:-1] in entries:
            raise DataError(
                f"two outputs would be named {'.'.join(key)!r}; mask_names={{...}} renames or "
                "drops a mask, and columns=[...] leaves a column out"
            )
        entries[key] = value
        self._parents.update(key[:end] for end in range(1, len(key)))

    def finish(self) -> Recipe:
        options, assembly = self.options, self.assembly
        groups = [group.spec for group in self._groups]
        paths = [key for group in self._groups for key in group.keys]
        is_flat = all(len(key) == 1 for key in paths)
        is_final = is_flat and paths == list(assembly.entries)
        native = _native.Recipe(
            {"groups": groups, "pad_nulls": options.pad_nulls, "max_bytes": options.max_bytes},
            [key[0] for key in paths] if is_final else paths,
            Batch,
            _from_dlpack() if options.return_tensors == "pt" else None,
        )
        return Recipe(
            native,
            groups,
            tuple(self._leaves.values()),
            None if is_final else assembly,
            tuple(finding for group in self._groups for finding in group.findings),
            tuple(self.columns),
            frozenset(self.tentative),
            self.may_restart,
            options,
        )


def _from_dlpack() -> Callable[[object], object]:
    """Returns the function that makes a torch tensor of a DLPack capsule.

    The public one takes three times as long as the private one that it ends in.
    """
    torch = importlib.import_module("torch")
    return getattr(torch._C, "_from_dlpack", torch.from_dlpack)  # type: ignore[no-any-return]


class Group:
    """A set of inputs that share a grid, and the outputs that are made from them.

    The `read` methods add an input and return its number. The `add` methods take such numbers to
    say what an output is made from.
    """

    def __init__(self, builder: Builder, number: int, padding: Padding | None) -> None:
        self._builder, self.number = builder, number
        self.spec: GroupSpec = {"padding": padding, "inputs": [], "outputs": [], "checks": []}
        self.keys: list[Path] = []
        self.findings: list[Finding] = []

    def read(self, leaf: Leaf, features: tuple[Axis, ...] = ()) -> int:
        """Adds the column `leaf` as an input, and returns the number of that input."""
        index = self.read_joined([[(leaf, None)]])
        spec = self.spec["inputs"][index]
        spec["features"] = features
        if packed := self._builder.packed.get(leaf.name):
            # Packs are made along the first axis, whatever the role.
            spec["features"] = features if len(features) == leaf.depth - 1 else axes_below(leaf, 0)
            spec["separator"] = packed.separator(self._builder.column)
            spec["pad_nulls"] = packed.column.null is not None
        return index

    def read_joined(self, blocks: Sequence[Sequence[tuple[Leaf, int | None]]]) -> int:
        """Adds an input that is put together from several columns, and returns its number.

        Each block gives one line for each row: the values of the block's columns, end to end. If a
        column is paired with a constant, the constant replaces each of its values. For example,
        `[[(prompt, 0), (answer, 1)]]` gives a 0 for each prompt token, then a 1 for each answer
        token.
        """
        column = self._builder.column
        segments: list[list[Segment]] = [
            [{"column": column(leaf), "constant": constant} for leaf, constant in block]
            for block in blocks
        ]
        self.spec["inputs"].append({"blocks": segments})
        return len(self.spec["inputs"]) - 1

    def add(self, key: Path, kind: Copy, input: int, dtype: str, pad: float = 0) -> int:
        """Adds an output that holds the values or the mask of `input`, and returns its number."""
        return self._output(key, {kind: input}, dtype, pad)

    def refuse(self, check: dict[str, object], message: str) -> None:
        """Makes the core run `check` on each batch, and raises `message` if it finds anything."""
        self.spec["checks"].append(check)
        self.findings.append(Finding(message, is_waste=False))

    def warn(self, check: dict[str, object], message: str) -> None:
        """Works as `refuse`, but only warns. It is for a batch that is right, but wastes work."""
        self.spec["checks"].append(check)
        self.findings.append(Finding(message, is_waste=True))

    def watch_positions(self, input: int, leaf: Leaf, may_mark_documents: bool) -> None:
        """Makes a restart in the stored positions `input` a new document, or else an error."""
        self.spec["inputs"][input]["must_rise"] = True
        if may_mark_documents and not self._builder.evidence.has_restarts:
            self._builder.may_restart = leaf.name

    def add_kept(self) -> Path:
        """Adds an output that says what truncation keeps of each line, and returns its key.

        The output is only read while the batch is assembled, and is not part of the batch.
        """
        self.keys.append(key := ("", "kept", str(self.number), str(len(self.keys))))
        self.spec["outputs"].append({"content": "kept", "dtype": "int64", "pad": 0})
        return key

    def add_positions(self, key: Path = (POSITION_IDS,), start: int | None = 0) -> None:
        self._output(key, {"positions": start}, self._builder.options.dtype)

    def _output(self, key: Path, content: object, dtype: str, pad: float = 0) -> int:
        self._builder.entry(key, None)
        self.keys.append(key)
        self.spec["outputs"].append({"content": content, "dtype": dtype, "pad": pad})
        return len(self.keys) - 1

    def add_causal_labels(self, targets: int, pad: float, gates: Sequence[int] = ()) -> int:
        """Adds `labels`, copied from the input `targets`, and returns the output's number.

        A token is not a target where any of the inputs `gates` is 0.
        """
        content = {"next_tokens": {"input": targets, "gates": list(gates)}}
        return self._output((LABELS,), content, self._builder.options.dtype, pad)

    def add_masked_labels(
        self,
        pad: float,
        special_ids: list[int],
        special_input: int | None,
        words: Words | None,
    ) -> int:
        """Masks the group's first output, adds `labels`, and returns the number of `labels`."""
        options = self._builder.options
        objective, vocabulary = options.objective, options.vocabulary
        assert isinstance(objective, MaskedLM) and vocabulary is not None  # noqa: PT018
        labels = self._output((LABELS,), "blank", options.dtype, pad)
        self.spec["masking"] = {
            "ids_output": 0,
            "labels_output": labels,
            "probability": float(objective.probability),
            "mask_share": float(objective.mask_replace_prob),
            "random_share": float(objective.random_replace_prob),
            "mask_id": vocabulary.mask_id,
            "vocabulary": vocabulary.size,
            "special_ids": special_ids,
            "special_input": special_input,
            "words": words,
        }
        return labels

    def add_documents(
        self,
        lengths: Leaf | None,
        *,
        flash_attn_kwargs: bool,
        seq_idx: bool,
        stored_positions: int | None = None,
    ) -> None:
        """Makes the group a packed batch, and adds the requested outputs about its documents.

        `lengths` is the column that lists the lengths of each row's documents. Without it, each row
        is one document, unless the input `stored_positions` has been found to restart.
        """
        boundaries: object = "rows"
        if lengths and self._builder.packs:
            boundaries = "pieces"
        elif lengths and lengths.is_numeric and lengths.depth == 1:
            boundaries = {"column": self._builder.column(lengths)}
        elif lengths:
            raise DataError(
                f"column {lengths.name!r} must list the lengths of each row's documents, but it "
                f"holds {lengths.type}; remove or rename it"
            )
        elif self._builder.evidence.has_restarts:
            boundaries = {"positions": stored_positions}
        self.spec["documents"] = boundaries
        if flash_attn_kwargs:
            for name in CU_SEQ_LENS:
                self._output((name,), "document_offsets", "int32")
            for name in MAX_LENGTHS:
                self._output((name,), "longest_document", "int64")
        if seq_idx:
            self._output((SEQ_IDX,), "document_index", "int32")
        # With the cache on, transformers ignores the positions when it builds its mask.
        self._builder.entry((USE_CACHE,), False)

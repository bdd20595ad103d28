"""What became of one call of a backbone, for a trainer's message and for `compare`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from padwise._schema.names import INPUT_IDS
from padwise.hf._skipping._flat import Flat
from padwise.hf._skipping._groups import Groups
from padwise.hf._skipping._layout import WORTHWHILE
from padwise.hf._skipping._rows import Rows

#: These are the names of the layouts, from the best to the worst.
LAYOUTS = FLAT, GROUPS, STOCK = "flat", "groups", "stock"
SHARING = "shared prefixes"


@dataclass(frozen=True)
class Outcome:
    rows: Rows
    layout: Flat | Groups | None
    #: Why the model does not allow `FLAT` or `SHARING`, as far as that was tried.
    refusals: Mapping[str, str]
    #: What kept the call from any layout.
    failure: str | None
    #: Whether an outer patch let the call skip anything.
    was_allowed: bool

    @property
    def name(self) -> str:
        return STOCK if self.layout is None else FLAT if isinstance(self.layout, Flat) else GROUPS

    @property
    def places(self) -> int:
        return self.rows.is_real.size

    @property
    def computed(self) -> int:
        return self.places if self.layout is None else self.layout.size

    @cached_property
    def why_unshared(self) -> str | None:
        """Why prefixes were not shared, if the rows have enough in common for that to matter."""
        if SHARING not in self.refusals or INPUT_IDS not in self.rows.values:
            return None
        distinct = Flat.of(self.rows, "counted", 0, True, []).size
        return self.refusals[SHARING] if distinct <= WORTHWHILE * len(self.rows.places) else None

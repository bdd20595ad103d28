"""Counts the chats that teach a model less than they seem to, and reports them once."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from padwise._errors import DataError
from padwise._util.messages import option, warn

NO_TARGET = "no target"


def unknown_role(role: str) -> str:
    return f"the unknown role {role!r}"


@dataclass
class ChatFindings:
    """How many of some rows have each problem, and which row has it first."""

    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, rows: int, problems: Mapping[str, Sequence[int]], describe: Callable[[int], str]
    ) -> Self:
        found = {problem: own for problem, own in problems.items() if len(own)}
        counts = Counter({problem: len(own) for problem, own in found.items()})
        return cls(rows, counts, {problem: describe(own[0]) for problem, own in found.items()})

    def add(self, later: "ChatFindings") -> None:
        self.rows += later.rows
        self.counts += later.counts
        self.first = later.first | self.first

    def report(self, are_all_rows: bool) -> None:
        """Warns of the problems. If these are all the rows and none has a target, it raises."""
        roles = [problem for problem in self.counts if problem != NO_TARGET]
        longer = option("max_length", "--max-length")
        remedy = f"name the model's turns 'assistant', and leave room for them in {longer}"
        if are_all_rows and self.rows and self.counts[NO_TARGET] == self.rows:
            cause = f", and some have {roles[0]}" if roles else ""
            raise DataError(
                f"none of {self.rows:,} chats has a target{cause}; {remedy}, or for prompts pass "
                f"{option('add_generation_prompt=True', '--add-generation-prompt')}"
            )
        if NO_TARGET in self.counts:
            warn(f"{self._counted(NO_TARGET)}, so they add nothing to the loss; {remedy}")
        if roles:
            others = f", and there are {len(roles) - 1:,} more such roles" if roles[1:] else ""
            warn(f"{self._counted(roles[0])}{others}; only an assistant's turns are targets")

    def _counted(self, problem: str) -> str:
        count, first = self.counts[problem], self.first[problem]
        return f"{count:,} of {self.rows:,} chats have {problem} (the first is {first})"

"""The options of `tokenize_chat` that `tokenize` does not have."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from padwise._util.pickling import Picklable, Pickled

#: The name of a column, the tools of all rows, False for none, or None for the usual column.
Tools = str | Sequence[Mapping[str, Any] | Callable[..., Any]] | Literal[False] | None


@dataclass(frozen=True)
class ChatOptions(Picklable):
    _pickled = Pickled(
        "chat options", "template", "tools", "completion", "variables", "prompts", "now"
    )

    template: str | None = None
    tools: Tools = None
    completion: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    #: Whether each text ends in the generation prompt. Such texts have no targets.
    prompts: bool = False
    #: The time that a template gets when it asks for today's date.
    now: datetime = field(default_factory=lambda: datetime.now())

    def identity(self) -> list[Any]:
        """Returns the options that change the ids, but for the template and the input columns."""
        tools = None if isinstance(self.tools, str) else self.tools
        changes = [tools, self.completion, dict(self.variables) or None, self.prompts or None]
        return [json.dumps(changes, default=repr)] if changes != [None] * 4 else []


def checked_tools(tools: Any) -> Tools:
    """Returns the `tools` argument, in which each function has become its JSON schema."""
    if tools is None or tools is False or isinstance(tools, str):
        return tools
    if not (
        isinstance(tools, list | tuple)
        and all(isinstance(tool, dict) or callable(tool) for tool in tools)
    ):
        raise TypeError(f"tools must be a column's name, a list of tools or False, not {tools!r}")
    from transformers.utils import get_json_schema

    schemas = [tool if isinstance(tool, dict) else get_json_schema(tool) for tool in tools]
    return copy.deepcopy(schemas) or False


def checked_variables(variables: Any) -> dict[str, Any]:
    if not isinstance(variables, Mapping | None):
        raise TypeError(f"chat_template_kwargs must be a dict, not {type(variables).__name__}")
    return copy.deepcopy(dict(variables or {}))

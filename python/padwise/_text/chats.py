"""Renders chats with their template, and finds the assistant's turns in the text."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from padwise._errors import RowError
from padwise._schema.types import is_list
from padwise._text.texts import Spans, Texts
from padwise._text.tokenizer import Tokenizer
from padwise._text.turns import CannotLocate, Turns
from padwise._util.messages import warn

Chat = list[dict[str, Any]]

_SHOWS_KEY = "{% if 'key' in messages[0] %}key{% endif %}"
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_ADVICE = "pass a chat_template that puts {% generation %} around the assistant's turns"


class Renderer:
    """Renders chats as `apply_chat_template` would, and locates the assistant's turns."""

    def __init__(self, tokenizer: Tokenizer, chat_template: str | None) -> None:
        if tokenizer.is_bare:
            raise TypeError("tokenize_chat needs a transformers tokenizer, which has the template")
        given = tokenizer.given
        if tokenizer.has_own("apply_chat_template"):
            raise TypeError(
                f"{type(given).__name__} has its own apply_chat_template, which tokenize_chat "
                "cannot follow; call it in Stream(transform=...)"
            )
        if getattr(given, "sanitize_control_tokens", False):
            raise ValueError(
                "a tokenizer with sanitize_control_tokens gives no assistant masks; set it to False"
            )
        try:
            # `apply_chat_template` calls this function, but does not pass on the character spans of
            # the assistant's turns.
            from transformers.utils.chat_template_utils import render_jinja_template
        except ImportError as error:
            raise ImportError("tokenize_chat needs a newer transformers; upgrade it") from error
        self._render_jinja = render_jinja_template
        #: The template for chats without tools, then the template for chats with tools.
        self.templates = [
            given.get_chat_template(chat_template),
            given.get_chat_template(chat_template, tools=[]),
        ]
        self.variables = dict(given.special_tokens_map)
        self._added_tokens = tokenizer.added_tokens
        self._turns: dict[str, Turns] = {}
        self._has_warned = False
        # In some versions of transformers, `apply_chat_template` drops the keys of a message whose
        # value is None. A trial shows whether the installed version does.
        trial = [{"role": "user", "content": "", "key": None}]
        shown = given.apply_chat_template(trial, chat_template=_SHOWS_KEY, tokenize=False)
        self._drops_nulls = not shown

    def rows(self, names: Sequence[str], columns: Sequence[pa.Array]) -> Texts:
        """Returns the text of each chat, with the spans of the assistant's turns.

        The first of `columns` holds the messages. A second column, if given, holds the tools.
        """
        if not self._has_warned and any(map(_may_have_lost_integers, columns)):
            self._has_warned = True
            warn(
                "tool calls or tools hold whole numbers in a field of floats, so what was written "
                "as 1 is rendered as 1.0; store them as JSON text, as datasets.load_dataset does "
                "for JSON files that need it"
            )
        chats, *rest = map(_values, names, columns)
        for row, chat in enumerate(chats):
            if problem := _problem_with(chat):
                raise RowError(names[0], row, problem)
            if self._drops_nulls and any(None in message.values() for message in chat):
                chats[row] = list(map(_without_nulls, chat))
        all_tools = rest[0] if rest else [None] * len(chats)
        rendered: list[tuple[str, Spans]] = []
        for tools, rows in itertools.groupby(range(len(chats)), all_tools.__getitem__):
            alike = [chats[row] for row in rows]
            try:
                rendered += self._with_spans(alike, tools)
            except Exception:
                # A template may raise any exception. Rendering the chats one by one finds the row
                # that caused it.
                for chat in alike:
                    rendered.append(self._alone(chat, tools, names[0], len(rendered)))
        texts = pa.array([text for text, _ in rendered], pa.large_string())
        return Texts(texts, spans=[spans for _, spans in rendered])

    def _alone(self, chat: Chat, tools: Any, column: str, row: int) -> tuple[str, Spans]:
        """Renders a single chat, and reports any failure as a `RowError` for `row`."""
        try:
            return self._with_spans([chat], tools)[0]
        except CannotLocate as error:
            problem = f"the assistant's turns cannot be located, since {error}; {_ADVICE}"
            raise RowError(column, row, problem) from None
        except Exception as error:
            raise RowError(column, row, f"the chat template fails on it: {error!r}") from error

    def _with_spans(self, chats: list[Chat], tools: Any) -> list[tuple[str, Spans]]:
        """Returns the text and the assistant's spans for chats that have the same tools.

        A template with `{% generation %}` reports the spans itself. For any other template, `Turns`
        works them out.
        """
        template = self.templates[tools is not None]
        render = functools.partial(self._render, template)
        if _MARKS_TURNS.search(template):
            texts, spans = render(chats, tools=tools, return_assistant_tokens_mask=True)
            return list(zip(texts, spans, strict=True))
        texts, _ = render(chats, tools=tools)
        if template not in self._turns:
            eos = self.variables.get("eos_token", "")
            self._turns[template] = Turns(render, self._added_tokens, eos)
        locate = self._turns[template].locate
        return [(text, locate(chat, text, tools)) for chat, text in zip(chats, texts, strict=True)]

    def _render(self, template: str, chats: list[Chat], **options: Any) -> Any:
        return self._render_jinja(chats, chat_template=template, **options, **self.variables)


def _problem_with(chat: Any) -> str | None:
    """Returns the reason why `chat` is not a valid chat, or None if it is valid."""
    if chat is None:
        return "the chat is null; leave such rows out"
    if not (isinstance(chat, list) and chat):
        return "a chat must be a list of one or more messages"
    if not all(isinstance(message, dict) and "role" in message for message in chat):
        return "each message needs a 'role', and its text in 'content'"
    return None


def _values(name: str, column: pa.Array) -> list[Any]:
    """Returns a column of chats or tools as Python values.

    A whole row, or each item of a row, may be stored as JSON text, which is parsed here.
    """
    values: list[Any] = column.to_pylist()
    if _are_whole_structs(column):
        return values
    as_written = _restorer(column.type)
    for row, value in enumerate(values):
        try:
            value = as_written(value)
            value = json.loads(value or "null") if isinstance(value, str) else value
            if isinstance(value, list):
                value = [json.loads(item) if isinstance(item, str) else item for item in value]
        except ValueError:
            raise RowError(name, row, "it holds text, and not a list or its JSON") from None
        values[row] = value
    return values


def _are_whole_structs(column: pa.Array) -> bool:
    """Returns whether the column holds lists of structs whose members are all non-null strings.

    That is the usual case, and it has no JSON to parse and no nulls to drop.
    """
    if not (is_list(column.type) and pa.types.is_struct(column.type.value_type)):
        return False
    members = column.flatten().flatten()
    return all(
        member.type in (pa.string(), pa.large_string()) and not member.null_count
        for member in members
    )


def _may_have_lost_integers(values: pa.Array, depth: int = 0) -> bool:
    """Returns whether a float field nested within a message or tool holds a whole number.

    Such a number may have been written as 1, and would be rendered as 1.0. A message's own fields,
    such as a weight, are ignored because templates do not render them. `depth` counts the structs
    around `values`.
    """
    if is_list(values.type):
        return _may_have_lost_integers(values.flatten(), depth)
    if pa.types.is_struct(values.type):
        return any(_may_have_lost_integers(member, depth + 1) for member in values.flatten())
    is_nested_float = depth > 1 and pa.types.is_float64(values.type)
    return is_nested_float and bool(pc.any(pc.equal(pc.floor(values), values)).as_py())


def _restorer(type: pa.DataType) -> Callable[[Any], Any]:
    """Returns a function that restores a value of this Arrow type to how it was written.

    The function parses JSON values and drops the null members of structs. Arrow gives every struct
    the keys of all rows, so `{"a": 1}` may have been stored as `{"a": 1, "b": None}`.
    """
    if getattr(type, "extension_name", None) == "arrow.json":
        return lambda text: text and json.loads(text)
    if is_list(type):
        inner = _restorer(type.value_type)
        return lambda items: items and list(map(inner, items))
    if pa.types.is_struct(type):
        by_key = {field.name: _restorer(field.type) for field in type}
        return lambda struct: (
            struct and {key: by_key[key](value) for key, value in _without_nulls(struct).items()}
        )
    return lambda value: value


def _without_nulls(members: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}

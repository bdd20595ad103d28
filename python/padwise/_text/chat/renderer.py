"""Renders rows of chats with their template, and says which spans of the texts are targets."""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from padwise._errors import RowError
from padwise._schema.chats import without_nulls
from padwise._schema.choosing import in_any_case
from padwise._schema.names import CHAT_TEMPLATE_KWARGS, CONVERSATIONS, MESSAGES, TOOLS
from padwise._text.chat import messages
from padwise._text.chat.marks import left_out
from padwise._text.chat.messages import ASSISTANT, Chat, is_target
from padwise._text.chat.options import ChatOptions
from padwise._text.chat.template import Template, reads_clock
from padwise._text.chat.turns import CannotLocate, Turn, Turns
from padwise._text.texts import Spans
from padwise._text.tokenizer import Tokenizer

_SHOWS_KEY = "{% if 'key' in messages[0] %}key{% endif %}"
_ADVICE = "pass a chat_template that puts {% generation %} around the assistant's turns"
_KNOWN_ROLES = {"system", "developer", "user", ASSISTANT, "tool"}
_PLAIN_KEYS = {"role", "content", "weight", "name"}
_TEMPLATES_KEPT = 64


class Rendered(NamedTuple):
    text: str
    targets: Spans
    #: For a row with a completion, the text that precedes it, with the generation prompt.
    prompt: str = ""


class _Row(NamedTuple):
    chat: Chat
    #: How many of the messages precede the completion, if there is one.
    prompt_length: int | None
    #: The row's tools and its own variables, as JSON text.
    setting: tuple[str, str]


class _LeftOut(Exception):
    """Raised when the template does not write something that the model should learn."""


class Renderer:
    """Renders chats as `apply_chat_template` would. It may be called from several threads.

    Without `infers`, only the columns that the options name are read, and roles and empty lists of
    tools reach the template as they are.
    """

    def __init__(self, tokenizer: Tokenizer, options: ChatOptions, infers: bool = True) -> None:
        _check_tokenizer(tokenizer)
        given, self._options, self._infers = tokenizer.given, options, infers
        #: The template for chats without tools, then the template for chats with tools.
        self.sources = [
            given.get_chat_template(options.template),
            given.get_chat_template(options.template, tools=[]),
        ]
        self.special_tokens = dict(given.special_tokens_map)
        self._added_tokens = tokenizer.added_tokens
        self._templates = functools.lru_cache(_TEMPLATES_KEPT)(self._template_for)
        # In some versions of transformers, `apply_chat_template` drops the keys of a message whose
        # value is None. A trial shows whether the installed version does.
        trial = [{"role": "user", "content": "", "key": None}]
        shown = given.apply_chat_template(trial, chat_template=_SHOWS_KEY, tokenize=False)
        self._drops_nulls = not shown

    @property
    def reads_clock(self) -> bool:
        is_pinned = "date_string" in self._options.variables
        return not is_pinned and any(map(reads_clock, self.sources))

    def inputs(self, present: list[str], column: str) -> dict[str, str]:
        """Returns the names of the columns to read, by what they hold. The chats come first."""
        options, usual = self._options, {name.strip().casefold(): name for name in present}
        if column == MESSAGES and MESSAGES not in usual:
            column = usual.get(CONVERSATIONS, column)
        named = {"chats": column, "completions": options.completion, "tools": options.tools}
        if self._infers:
            named["tools"] = usual.get(TOOLS) if options.tools is None else options.tools
            named["variables"] = usual.get(CHAT_TEMPLATE_KWARGS)
        return {
            kind: in_any_case(present, name)
            for kind, name in named.items()
            if isinstance(name, str)
        }

    def render(
        self, names: Mapping[str, str], columns: Mapping[str, pa.Array]
    ) -> tuple[list[Rendered], dict[str, list[int]]]:
        """Returns the rendered rows, and for each unknown role the rows that have it."""
        rows = self._rows(names, columns)
        rendered: list[Rendered] = []
        for _, group in itertools.groupby(rows, lambda row: row.setting):
            alike = list(group)
            try:
                rendered += self._render(alike)
            except Exception:
                # A template may raise any exception. Rendering the chats one by one finds the row
                # that caused it.
                for row in alike:
                    rendered.append(self._render_alone(row, names["chats"], len(rendered)))
        return rendered, self._unknown_roles([row.chat for row in rows])

    def _rows(self, names: Mapping[str, str], columns: Mapping[str, pa.Array]) -> list[_Row]:
        def as_json(kind: str, read: Any, default: Any) -> Iterator[str]:
            if kind not in columns:
                return itertools.repeat(json.dumps(default))
            values = read(names[kind], columns[kind])
            values = (value or None for value in values) if self._infers else values
            return (json.dumps(value, default=str) for value in values)

        chats = messages.read_chats(names["chats"], columns["chats"])
        prompt_lengths: list[int | None] = [None] * len(chats)
        if "completions" in columns:
            completions = messages.read_chats(names["completions"], columns["completions"])
            prompt_lengths = list(map(len, chats))
            chats = [chat + own for chat, own in zip(chats, completions, strict=True)]
        if self._infers:
            messages.rename_roles(chats)
        if self._drops_nulls:
            for row, chat in enumerate(chats):
                if any(None in message.values() for message in chat):
                    chats[row] = list(map(without_nulls, chat))
        tools = as_json("tools", messages.read_tools, self._options.tools or None)
        settings = zip(tools, as_json("variables", messages.read_variables, None), strict=False)
        return list(map(_Row, chats, prompt_lengths, settings))

    def _unknown_roles(self, chats: list[Chat]) -> dict[str, list[int]]:
        """Returns the rows with each role that is neither usual nor named by the template."""
        unusual = {message["role"] for chat in chats for message in chat} - _KNOWN_ROLES
        source = "".join(self.sources).replace("'", '"')
        return {
            role: [row for row, chat in enumerate(chats) if any(m["role"] == role for m in chat)]
            for role in sorted(unusual)
            if f'"{role}"' not in source
        }

    def _render_alone(self, row: _Row, column: str, number: int) -> Rendered:
        """Renders a single row, and reports any failure as a `RowError` for row `number`."""
        try:
            return self._render([row])[0]
        except _LeftOut as error:
            problem = (
                f"the chat template leaves out {error}, so it cannot be located or learned; take "
                "it out of the data, or pass a chat_template that writes it, with or without "
                "{% generation %}"
            )
            raise RowError(column, number, problem) from None
        except CannotLocate as error:
            problem = f"the assistant's turns cannot be located, since {error}; {_ADVICE}"
            raise RowError(column, number, problem) from None
        except Exception as error:
            raise RowError(column, number, f"the chat template fails on it: {error!r}") from None

    def _render(self, rows: list[_Row]) -> list[Rendered]:
        """Renders rows that have the same setting."""
        tools_json, variables = rows[0].setting
        tools, chats = json.loads(tools_json), [row.chat for row in rows]
        template, turns = self._templates(tools is not None, variables)
        if self._options.prompts:
            return [Rendered(text, []) for text in template.texts(chats, tools, prompts=True)]
        if template.marks_turns:
            texts, marked = template.texts_and_spans(chats, tools)
        else:
            texts, marked = template.texts(chats, tools), [[]] * len(chats)
        # Finding the gaps between messages takes several renderings, which pays only if there are
        # no tools, or if several rows share them.
        may_be_copied = not template.marks_turns and (tools is None or len(rows) > 1)
        rendered = []
        for (chat, prompt_length, _), text, spans in zip(rows, texts, marked, strict=True):
            is_plain = _is_plain(chat)
            copied = turns.where_copied(chat, text, tools_json) if may_be_copied else None
            is_whole = is_plain and (copied is not None or _is_in(chat, text, spans))
            if not is_whole and (missing := left_out(template, chat, tools)):
                raise _LeftOut(missing)
            if copied is not None:
                spans = copied
            elif not template.marks_turns:
                spans = _targets(chat, turns.locate(chat, text, tools))
            elif not all(is_target(message) for message in chat if message["role"] == ASSISTANT):
                spans = _weighted(chat, spans, turns.locate(chat, text, tools))
            if prompt_length is None:
                rendered.append(Rendered(text, spans))
                continue
            # As in TRL, all of a completion is a target, unless one of its messages is not.
            spans = [(0, len(text))] if all(map(is_target, chat[prompt_length:])) else spans
            prompt = template.text(chat[:prompt_length], tools, prompts=True)
            rendered.append(Rendered(text, spans, prompt))
        return rendered

    def _template_for(self, has_tools: bool, own_variables: str) -> tuple[Template, Turns]:
        own = json.loads(own_variables) or {}
        variables = {**self.special_tokens, **self._options.variables, **own}
        template = Template(self.sources[has_tools], variables, self._options.now)
        return template, Turns(template, self._added_tokens, variables.get("eos_token", ""))


def _check_tokenizer(tokenizer: Tokenizer) -> None:
    if tokenizer.is_bare:
        raise TypeError("tokenize_chat needs a transformers tokenizer, which has the template")
    if tokenizer.has_own("apply_chat_template"):
        raise TypeError(
            f"{type(tokenizer.given).__name__} has its own apply_chat_template, which "
            "tokenize_chat cannot follow; call it in Stream(transform=...)"
        )
    if getattr(tokenizer.given, "sanitize_control_tokens", False):
        raise ValueError(
            "a tokenizer with sanitize_control_tokens gives no assistant masks; set it to False"
        )


def _is_plain(chat: Chat) -> bool:
    """Returns whether the messages hold nothing to learn but their content."""
    return _PLAIN_KEYS.issuperset(itertools.chain.from_iterable(chat))


def _is_in(chat: Chat, text: str, spans: Spans) -> bool:
    """Returns whether each answer is in the span that the template marked for it."""
    answers = [message.get("content") for message in chat if message["role"] == ASSISTANT]
    return len(answers) == len(spans) and all(
        isinstance(answer, str) and answer.strip() in text[start:end]
        for answer, (start, end) in zip(answers, spans, strict=True)
    )


def _targets(chat: Chat, turns: list[Turn]) -> Spans:
    return [(turn.start, turn.end) for turn in turns if is_target(chat[turn.message])]


def _weighted(chat: Chat, marked: Spans, turns: list[Turn]) -> Spans:
    """Returns the spans that the template marked, but for those of turns with a weight of 0."""

    def is_kept(end: int) -> bool:
        begun = [turn for turn in turns if turn.start < end]
        return not begun or is_target(chat[begun[-1].message])

    return [(start, end) for start, end in marked if is_kept(end)]

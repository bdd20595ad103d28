"""A chat template together with its variables, and with a date that stands still."""

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import datetime
from typing import Any

from padwise._text.chat.messages import Chat
from padwise._text.texts import Spans
from padwise._text.tokenizer import LOCK

_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_CLOCK = "strftime_now"
#: `transformers` passes no functions to a template, so a macro takes the place of its clock. Jinja
#: drops the line break after a tag.
_STOPPED_CLOCK = "{% macro strftime_now(format) %}{{ padwise_dates[format] }}{% endmacro %}\n"


def reads_clock(source: str) -> bool:
    return _CLOCK in source


class Template:
    """Renders chats as `apply_chat_template` does.

    A template that asks for today's date gets the variable `date_string`, or else that of `now`.
    """

    def __init__(self, source: str, variables: Mapping[str, Any], now: datetime) -> None:
        # `apply_chat_template` calls this function, but does not pass on the spans of the turns.
        from transformers.utils.chat_template_utils import render_jinja_template

        self.marks_turns = _MARKS_TURNS.search(source) is not None
        self._render, self._arguments = render_jinja_template, dict(variables)
        if reads_clock(source):
            self._arguments["padwise_dates"] = _dates(source, now, variables.get("date_string"))
            source = _STOPPED_CLOCK + source
        self._arguments["chat_template"] = source

    def text(self, chat: Chat, tools: Any, *, prompts: bool = False) -> str:
        return self.texts([chat], tools, prompts=prompts)[0]

    def texts(self, chats: Sequence[Chat], tools: Any, *, prompts: bool = False) -> list[str]:
        """Returns the text of each chat. With `prompts`, it ends in the generation prompt."""
        return self._rendered(chats, tools, add_generation_prompt=prompts)[0]

    def texts_and_spans(self, chats: Sequence[Chat], tools: Any) -> tuple[list[str], list[Spans]]:
        """Returns the texts, and the spans that the template marks with `{% generation %}`."""
        return self._rendered(chats, tools, return_assistant_tokens_mask=True)

    def _rendered(
        self, chats: Sequence[Chat], tools: Any, **options: bool
    ) -> tuple[list[str], list[Spans]]:
        # In transformers 4, all threads that render a template record their spans in one place.
        with LOCK if self.marks_turns else nullcontext():
            texts, spans = self._render(chats, **{"tools": tools, **self._arguments, **options})
        return texts, spans


@functools.lru_cache(maxsize=64)
def _dates(source: str, now: datetime, date_string: str | None) -> dict[str, str]:
    """Returns the date in each format that a string in the template `source` may be."""
    from jinja2 import Environment

    strings = (text[1:-1] for _, kind, text in Environment().lex(source) if kind == "string")
    return {text: date_string or now.strftime(text) for text in strings if "%" in text}

"""Locates an assistant's turns under a template that does not mark them.

The chat is rendered a second time, as an outline with a placeholder for each such turn. What the
real text has in place of a placeholder is that turn, whatever the template made of it.

Most templates copy each message as it is, between texts that only the roles decide. Where that
gives the real text, the second rendering is spared.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from padwise._text.texts import Spans

_PLACEHOLDER = "padwise-placeholder-4f1c9e"
_ROLE_ORDERS_KEPT = 1024


class CannotLocate(Exception):
    """Says why."""


def _with_placeholders(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def replaced(message: dict[str, Any]) -> dict[str, Any]:
        has_parts = isinstance(message.get("content"), list)
        content = [{"type": "text", "text": _PLACEHOLDER}] if has_parts else _PLACEHOLDER
        return {"role": "assistant", "content": content}

    return [replaced(it) if it["role"] == "assistant" else it for it in chat]


class Turns:
    def __init__(self, render: Callable[..., Any], added_tokens: Sequence[str], eos: str) -> None:
        self._render = render
        self._gaps = functools.lru_cache(_ROLE_ORDERS_KEPT)(self._gaps_for)
        longest_first = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        # "(?!)" never matches.
        self._token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        #: What opens a turn at inference, and what ends one.
        self._opening = self._ending = ""
        question = [{"role": "user", "content": "?"}]
        answer = {"role": "assistant", "content": _PLACEHOLDER}
        try:
            (asked, answered), _ = render([question, [*question, answer]])
            (prompt,), _ = render([question], add_generation_prompt=True)
        except Exception:  # the template takes no such chat
            return
        self._opening = prompt.removeprefix(asked)
        after = answered.partition(_PLACEHOLDER)[2]
        token = self._token.search(after)
        self._ending = after[: token.end()] if token else after.rstrip() or after
        if after.startswith(eos, len(self._ending)):  # which is what stops a generation
            self._ending += eos

    def locate(self, chat: list[dict[str, Any]], text: str, tools: Any) -> Spans:
        if tools is None and (spans := self._where_copied(chat, text)) is not None:
            return spans
        try:
            (outline,), _ = self._render([_with_placeholders(chat)], tools=tools)
        except Exception as error:
            raise CannotLocate(f"the template fails without their content ({error!r})") from error
        return self._by_outline(chat, text, outline)

    def _gaps_for(self, roles: tuple[str, ...]) -> list[tuple[str, int]] | None:
        """The text before the messages and after each, and how much of it ends a turn."""
        try:
            (outline,), _ = self._render([[{"role": it, "content": _PLACEHOLDER} for it in roles]])
        except Exception:  # the template needs more than that
            return None
        gaps = outline.split(_PLACEHOLDER)
        endings = [(gap, len(gap) - len(self._without_ending(gap))) for gap in gaps]
        return endings if len(gaps) == len(roles) + 1 else None

    def _where_copied(self, chat: list[dict[str, Any]], text: str) -> Spans | None:
        gaps = self._gaps(tuple([message["role"] for message in chat]))
        if gaps is None:
            return None
        parts, start, spans = [gaps[0][0]], len(gaps[0][0]), []
        for message, (gap, ending) in zip(chat, gaps[1:], strict=True):
            content = message.get("content")
            if len(message) != 2 or not isinstance(content, str):
                return None
            if message["role"] == "assistant":
                spans.append((start, start + len(content) + ending))
            parts += content, gap
            start += len(content) + len(gap)
        return spans if "".join(parts) == text else None

    def _by_outline(self, chat: list[dict[str, Any]], text: str, outline: str) -> Spans:
        turns = [message for message in chat if message["role"] == "assistant"]
        before, *gaps = outline.split(_PLACEHOLDER)
        if len(gaps) != len(turns):
            raise CannotLocate("the template does not write each of them once")
        if not turns:
            return []
        start = next((len(it) for it in self._forms(before) if text.startswith(it)), None)
        if start is None:
            raise CannotLocate("the text before the first one depends on its content")
        spans = []
        for number, (turn, gap) in enumerate(zip(turns, gaps, strict=True), 1):
            between = self._without_ending(gap)
            if number < len(turns):
                end, following = self._find(text, between, _skip_content(text, start, turn))
            elif text.endswith(between, start):
                end = following = len(text) - len(between)
            else:
                raise CannotLocate("the text after the last one depends on its content")
            spans.append((start, end))
            start = following
        return spans

    def _without_ending(self, gap: str) -> str:
        if self._ending and gap.startswith(self._ending):
            return gap[len(self._ending) :]
        token = self._token.match(gap)
        return gap[token.end() :] if token else gap.lstrip()

    def _forms(self, before_turn: str) -> list[str]:
        """Itself, and without what only a plain turn starts with, such as an empty thought."""
        start, opening, _ = before_turn.rpartition(self._opening or _PLACEHOLDER)
        return [before_turn, start + opening] if opening else [before_turn]

    def _find(self, text: str, between: str, start: int) -> tuple[int, int]:
        """Where `between` next starts, and where its longest form that is there ends."""
        forms = self._forms(between)
        at = text.find(forms[-1], start) if between else -1
        if at < 0:
            raise CannotLocate("the text between two of them is empty, or depends on their content")
        return at, at + len(next(it for it in forms if text.startswith(it, at)))


def _skip_content(text: str, start: int, turn: dict[str, Any]) -> int:
    """So that a turn that quotes the next one is not taken to end there."""
    content = turn.get("content")
    forms = (content, content.strip()) if isinstance(content, str) else ()
    return start + next((len(it) for it in forms if text.startswith(it, start)), 0)

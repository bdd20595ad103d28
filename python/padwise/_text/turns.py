"""Locates the assistant's turns in a chat whose template does not mark them.

The chat is rendered a second time, with a placeholder as the content of each assistant turn. The
result is called the *outline*, and its text around the placeholders is the *gaps*. Whatever the
real text has in place of a placeholder is that turn, however the template changed its content.

Most templates copy each message unchanged, between gaps that depend only on the roles. Those gaps
are cached. If joining them with the messages gives the real text, the second rendering is skipped.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from padwise._text.texts import Spans

_PLACEHOLDER = "padwise-placeholder-4f1c9e"
_ROLE_ORDERS_KEPT = 1024


class CannotLocate(Exception):
    """Raised when the assistant's turns cannot be located. The message gives the reason."""


def _with_placeholders(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns `chat` with each assistant message reduced to its role and a placeholder."""

    def replaced(message: dict[str, Any]) -> dict[str, Any]:
        has_parts = isinstance(message.get("content"), list)
        content = [{"type": "text", "text": _PLACEHOLDER}] if has_parts else _PLACEHOLDER
        return {"role": "assistant", "content": content}

    return [replaced(message) if message["role"] == "assistant" else message for message in chat]


class Turns:
    """Locates the assistant's turns in the chats that one template renders."""

    def __init__(self, render: Callable[..., Any], added_tokens: Sequence[str], eos: str) -> None:
        self._render = render
        self._gaps = functools.lru_cache(_ROLE_ORDERS_KEPT)(self._gaps_for)
        longest_first = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        # This matches any added token, with the whitespace before it. If there are no added tokens,
        # the pattern is "(?!)", which never matches.
        self._token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        #: The generation prompt that opens an assistant turn, and the text that ends such a turn.
        #: In ChatML, they are "<|im_start|>assistant\n" and "<|im_end|>".
        self._opening = self._ending = ""
        question = [{"role": "user", "content": "?"}]
        answer = {"role": "assistant", "content": _PLACEHOLDER}
        try:
            (asked, answered), _ = render([question, [*question, answer]])
            (prompt,), _ = render([question], add_generation_prompt=True)
        except Exception:
            # The template refuses the trial chat, so the opening and ending stay empty.
            return
        self._opening = prompt.removeprefix(asked)
        after = answered.partition(_PLACEHOLDER)[2]
        token = self._token.search(after)
        self._ending = after[: token.end()] if token else after.rstrip() or after
        # An EOS token right after the ending is part of the turn, since it stops generation.
        if after.startswith(eos, len(self._ending)):
            self._ending += eos

    def locate(self, chat: list[dict[str, Any]], text: str, tools: Any) -> Spans:
        """Returns the spans of the assistant's turns in `text`, which is the rendered `chat`.

        A span includes the text that ends the turn. Raises `CannotLocate` on failure.
        """
        if tools is None and (spans := self._where_copied(chat, text)) is not None:
            return spans
        try:
            (outline,), _ = self._render([_with_placeholders(chat)], tools=tools)
        except Exception as error:
            raise CannotLocate(f"the template fails without their content ({error!r})") from error
        return self._by_outline(chat, text, outline)

    def _gaps_for(self, roles: tuple[str, ...]) -> list[tuple[str, int]] | None:
        """Returns the gaps before the first message and after each one, for these roles.

        Each gap comes with the number of its leading characters that end the previous turn. The
        result is None if the template fails, or does not write each message once.
        """
        try:
            (outline,), _ = self._render(
                [[{"role": role, "content": _PLACEHOLDER} for role in roles]]
            )
        except Exception:
            # The template needs more than a role and a plain text in each message.
            return None
        gaps = outline.split(_PLACEHOLDER)
        endings = [(gap, len(gap) - len(self._without_ending(gap))) for gap in gaps]
        return endings if len(gaps) == len(roles) + 1 else None

    def _where_copied(self, chat: list[dict[str, Any]], text: str) -> Spans | None:
        """Returns the spans if `text` is the unchanged messages between their gaps, else None."""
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
        """Returns the spans by finding the gaps of `outline`, one after another, in `text`."""
        turns = [message for message in chat if message["role"] == "assistant"]
        before, *gaps = outline.split(_PLACEHOLDER)
        if len(gaps) != len(turns):
            raise CannotLocate("the template does not write each of them once")
        if not turns:
            return []
        start = next((len(form) for form in self._forms(before) if text.startswith(form)), None)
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
        """Returns `gap` without the text at its start that ends the previous turn.

        That text is the template's usual ending, or else an added token, or else whitespace.
        """
        if self._ending and gap.startswith(self._ending):
            return gap[len(self._ending) :]
        token = self._token.match(gap)
        return gap[token.end() :] if token else gap.lstrip()

    def _forms(self, before_turn: str) -> list[str]:
        """Returns the forms that the text before a turn may have in the real chat, longest first.

        The first form is `before_turn` itself. The second stops after the generation prompt. It
        leaves out what a template adds only to a turn of plain text, such as an empty `<think>`
        block.
        """
        start, opening, _ = before_turn.rpartition(self._opening or _PLACEHOLDER)
        return [before_turn, start + opening] if opening else [before_turn]

    def _find(self, text: str, between: str, start: int) -> tuple[int, int]:
        """Returns the start and end of the next occurrence of `between` in `text`, from `start`.

        The search is for the shortest form of `between`. The end is that of the longest form that
        matches at the position found.
        """
        forms = self._forms(between)
        at = text.find(forms[-1], start) if between else -1
        if at < 0:
            raise CannotLocate("the text between two of them is empty, or depends on their content")
        return at, at + len(next(form for form in forms if text.startswith(form, at)))


def _skip_content(text: str, start: int, turn: dict[str, Any]) -> int:
    """Returns the position after the turn's content, or `start` if the content is not there.

    The search for the next gap begins at that position. Otherwise a turn that quotes the start of
    the next message would seem to end at the quote.
    """
    content = turn.get("content")
    forms = (content, content.strip()) if isinstance(content, str) else ()
    return start + next((len(form) for form in forms if text.startswith(form, start)), 0)

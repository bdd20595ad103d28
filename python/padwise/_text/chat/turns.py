"""Locates the assistant's turns in a rendered chat, by one rule for all templates.

A turn is what the model must generate. It starts where the generation prompt ends, or where that
prompt and the text diverge. It ends with the token that stops generation.

Templates rewrite history: they drop old reasoning, and move the system message. So a prompt cannot
be compared with the text from its start. The chat is rendered again with a mark in each message,
and the two are compared from the last mark that they share.

Most templates copy plain messages unchanged, between *gaps* that depend only on the roles. Those
gaps are cached. If joining them with the messages gives the text, nothing is rendered again.
"""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from padwise._text.chat.marks import (
    MARK,
    calls_of,
    mark,
    text_of,
    with_mark,
    with_marked_calls,
    with_text,
)
from padwise._text.chat.messages import ASSISTANT, Chat, Message, is_target
from padwise._text.chat.template import Template
from padwise._text.texts import Spans, shared_length

#: The content of the messages in a trial, and of those in the chat that gaps are read from.
_PLACEHOLDER, _FILLER = "padwise-placeholder-4f1c9e", "padwise-filler-4f1c9e"
_ROLE_ORDERS_KEPT = 1024


class CannotLocate(Exception):
    """Raised when the assistant's turns cannot be located. The message gives the reason."""


class Turn(NamedTuple):
    #: The number of the assistant's message in its chat.
    message: int
    start: int
    end: int
    #: The end of the generation prompt that the text does not have, such as an opened `<think>`.
    unmatched: str = ""


class _Gap(NamedTuple):
    """The text after a plain message. The other fields are for an assistant's message."""

    text: str
    #: How many characters of the turn lie before the content, and how many after it.
    margins: tuple[int, int] | None = None
    #: A content that starts with this character may continue the generation prompt.
    continues_prompt: str = ""


class Turns:
    """Locates the assistant's turns in the chats that one template renders."""

    def __init__(self, template: Template, added_tokens: Sequence[str], eos: str) -> None:
        self._template = template
        self._gaps = functools.lru_cache(_ROLE_ORDERS_KEPT)(self._gaps_for)
        longest_first = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        # Without added tokens, the pattern is "(?!)", which never matches.
        token = f"(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})"
        self._token, self._last_token = re.compile(rf"\s*{token}"), re.compile(rf"{token}$")
        self._word = re.compile(rf"(?:{token}|\w+|.)\n?", re.DOTALL)
        #: What follows a question up to the answer, and what follows a last answer. In ChatML, they
        #: are "<|im_end|>\n<|im_start|>assistant\n" and "<|im_end|>\n".
        self._opening = self._closing = ""
        #: The start of `_closing` that stops generation. In ChatML, that is "<|im_end|>".
        self._ending = ""
        #: Whether the template has a generation prompt. Without one, turns start at their content.
        self._has_prompt = False
        self._trial_content: Any = _PLACEHOLDER
        for content in (_PLACEHOLDER, [{"type": "text", "text": _PLACEHOLDER}]):
            # A template may refuse either kind of content, with any exception.
            with suppress(Exception):
                self._learn(content, re.compile(rf"{token}+"), eos)
                self._trial_content = content
                break

    def _learn(self, content: Any, tokens: re.Pattern[str], eos: str) -> None:
        """Reads how turns open and close from a trial chat."""
        chat = [{"role": role, "content": content} for role in ("user", ASSISTANT)]
        prompt = self._template.text(chat[:1], None, prompts=True)
        _, between, closing = self._template.text(chat, None).split(_PLACEHOLDER)
        self._has_prompt = prompt != self._template.text(chat[:1], None)
        self._opening = prompt.partition(_PLACEHOLDER)[2] if self._has_prompt else between
        # Some templates end every text with the generation prompt. Its tokens stop nothing.
        stop = (self._token if closing == self._opening else tokens).search(closing)
        ending = closing[: stop.end()] if stop else closing.rstrip() or closing
        self._closing = closing
        self._ending = ending + eos if closing.startswith(eos, len(ending)) else ending

    def where_copied(self, chat: Chat, text: str, tools: str) -> Spans | None:
        """Returns the targets if `text` is the messages between their gaps, and else None.

        `tools` is JSON text.
        """
        gaps = self._gaps(tuple([message["role"] for message in chat]), tools)
        if gaps is None:
            return None
        parts, at, spans = [gaps[0].text], len(gaps[0].text), []
        for message, (gap, margins, continues_prompt) in zip(chat, gaps[1:], strict=True):
            content = message.get("content")
            if type(content) is not str:
                return None
            if not text.startswith(content, at):
                content = content.strip()
            if margins and is_target(message):
                if continues_prompt and content.startswith(continues_prompt):
                    return None
                spans.append((at - margins[0], at + len(content) + margins[1]))
            parts += content, gap
            at += len(content) + len(gap)
        return spans if "".join(parts) == text else None

    def _gaps_for(self, roles: tuple[str, ...], tools: str) -> list[_Gap] | None:
        """Returns the gaps around the messages, or None if the template does not copy them."""
        chat = [{"role": role, "content": _FILLER} for role in roles]
        try:
            outline = self._template.text(chat, json.loads(tools))
            turns = {turn.message: turn for turn in self.locate(chat, outline, json.loads(tools))}
        except Exception:
            # The template needs more than a role and a plain text in each message.
            return None
        first, *others = outline.split(_FILLER)
        if len(others) != len(roles):
            return None
        gaps, at = [_Gap(first)], len(first)
        for number, text in enumerate(others):
            end = at + len(_FILLER)
            if turn := turns.get(number):
                gaps.append(_Gap(text, (at - turn.start, turn.end - end), turn.unmatched[:1]))
            else:
                gaps.append(_Gap(text))
            at = end + len(text)
        return gaps

    def locate(self, chat: Chat, text: str, tools: Any) -> list[Turn]:
        """Returns the assistant's turns in `text`, which is the rendered `chat`."""
        for marking in (_marked_at_ends, _marked_sparingly):
            marked = [marking(message, number) for number, message in enumerate(chat)]
            marked_text = self._template.text(marked, tools)
            if MARK.sub("", marked_text) == text:
                break
        else:
            raise CannotLocate("the template rewrites the messages")
        found = _MarkedText(marked_text)
        return [
            turn._replace(start=found.unmarked(turn.start), end=found.unmarked(turn.end))
            for turn in self._turns(marked, found, tools)
        ]

    def _turns(self, chat: Chat, text: "_MarkedText", tools: Any) -> Iterator[Turn]:
        end = 0
        for number, message in enumerate(chat):
            if message["role"] != ASSISTANT:
                continue
            context = _context(chat, number)
            start, unmatched = self._start(context, text, tools, end)
            # Results may be stored in the message that calls for them.
            own = {key: value for key, value in message.items() if key != "tool_responses"}
            as_last = self._template.text([*context, own], tools)
            if text.between(mark(number, "call0"), mark(number, "text")) not in as_last:
                # This template writes the content after the calls' results, as a turn of its own.
                no_content = {"content": ""}
                end = self._end(self._template.text([*context, own | no_content], tools), text)
                yield Turn(number, start, end, unmatched)
                context = [*context, message | no_content, *_results(chat, number)]
                start, _ = self._start(context, text, tools, end)
                end = self._stop(text.text, text.end_of(mark(number, "text")), self._ending)
            else:
                end = self._end(as_last, text)
            yield Turn(number, min(start, end), end, unmatched)

    def _start(
        self, context: Chat, text: "_MarkedText", tools: Any, earliest: int
    ) -> tuple[int, str]:
        """Returns where the turn after `context` starts, and the prompt's end that is not there."""
        if context and self._has_prompt:
            prompt = self._template.text(context, tools, prompts=True)
        else:
            answered = [*context, {"role": ASSISTANT, "content": self._trial_content}]
            prompt = self._template.text(answered, tools).partition(_PLACEHOLDER)[0]
        at, prompt = text.aligned(prompt)
        shared = shared_length(prompt, text.text[at : at + len(prompt)])
        if shared < len(prompt):
            if len(prompt) - shared > len(self._opening):
                raise CannotLocate("the template writes what precedes one in two ways")
            # The turn starts at the word or added token in which the prompt and the text diverge.
            words = self._word.finditer(prompt, max(0, shared - len(self._opening)))
            shared = max((word.start() for word in words if word.start() <= shared), default=shared)
        return max(at + shared, earliest), prompt[shared:]

    def _end(self, as_last: str, text: "_MarkedText") -> int:
        """Returns where a turn ends in `text`. `as_last` is a text that ends with that turn."""
        at, rest = text.aligned(as_last)
        if rest.endswith(self._closing):
            body, ending = rest.removesuffix(self._closing), self._ending
        elif stop := self._last_token.search(rest.rstrip()):
            # A turn that calls a tool may have a stop token of its own.
            body, ending = rest[: stop.start()], stop.group()
        else:
            body, ending = rest.rstrip(), None
        if not text.text.startswith(body, at):
            raise CannotLocate("the template writes the end of one in two ways")
        return at + len(body) if ending is None else self._stop(text.text, at + len(body), ending)

    def _stop(self, text: str, at: int, ending: str) -> int:
        """Returns the end of what stops a turn at `at`: `ending`, or else the next added token.

        An earlier turn may have another stop token than a last one, or only the next role's token.
        """
        if ending and text.startswith(ending, at):
            return at + len(ending)
        token = self._token.match(text, at)
        return token.end() if token else len(text) - len(text[at:].lstrip())


class _MarkedText:
    """A rendered chat whose messages have marks."""

    def __init__(self, text: str) -> None:
        self.text, self._found = text, list(MARK.finditer(text))
        self._ends: dict[str, int] = {}
        for found in self._found:
            if found.group() in self._ends and "text" in found.group():
                raise CannotLocate("the template does not write each of them once")
            self._ends.setdefault(found.group(), found.end())

    def end_of(self, mark: str) -> int:
        return self._ends[mark]

    def between(self, first: str, second: str) -> str:
        """Returns the text between two marks, which is empty unless both are there in order."""
        return self.text[self._ends.get(first, len(self.text)) : self._ends.get(second, 0)]

    def aligned(self, other: str) -> tuple[int, str]:
        """Returns the end of the last mark that `other` has too, and what follows it in `other`."""
        shared = [mark for mark in dict.fromkeys(MARK.findall(other)) if mark in self._ends]
        return (self._ends[shared[-1]], other.partition(shared[-1])[2]) if shared else (0, other)

    def unmarked(self, at: int) -> int:
        """Returns the position `at` in the same text without marks."""
        return at - sum(len(found.group()) for found in self._found if found.end() <= at)


def _marked_at_ends(message: Message, number: int) -> Message:
    """Marks the end of a user's or an assistant's text, and the functions that it calls."""
    text, calls = text_of(message), calls_of(message)
    if message["role"] in ("user", ASSISTANT) and text is not None and (text.strip() or not calls):
        part = "text" if message["role"] == ASSISTANT else "question"
        message = with_text(message, with_mark(text, mark(number, part)))
    return with_marked_calls(message, number)


def _marked_sparingly(message: Message, number: int) -> Message:
    """Marks a message for a template that looks at how its text ends, or whether it has any."""
    text = text_of(message)
    if text and message["role"] == "user":
        return with_text(message, with_mark(text, mark(number, "question"), len(text) // 2))
    if text and message["role"] == ASSISTANT and not calls_of(message):
        return with_text(message, with_mark(text, mark(number, "text"), len(text)))
    return with_marked_calls(message, number)


def _context(chat: Chat, number: int) -> Chat:
    """Returns the messages that decide how message `number` is prompted.

    They are those before the first turn, the last question, and all from the previous turn on.
    Leaving out the rest keeps the time for a long chat linear.
    """
    before = chat[:number]
    turns = [at for at, message in enumerate(before) if message["role"] in ("user", ASSISTANT)]
    if not turns:
        return before
    question = [at for at in turns if chat[at]["role"] == "user" and at < turns[-1]][-1:]
    kept = question if chat[turns[-1]]["role"] == ASSISTANT else []
    return [*before[: turns[0]], *(chat[at] for at in kept), *before[turns[-1] :]]


def _results(chat: Chat, number: int) -> Chat:
    """Returns the results of the tools that message `number` calls."""
    return list(takewhile(lambda message: message["role"] == "tool", chat[number + 1 :]))

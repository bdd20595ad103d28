"""Puts marks into messages, to see where a template writes their parts and whether it does."""

import re
from typing import Any

from padwise._text.chat.messages import ASSISTANT, Chat, Message
from padwise._text.chat.template import Template

#: A mark is made of letters and digits, so that it survives JSON and any escaping.
MARK = re.compile(r"padwise4f1c\d+[a-z]+\d*x9e")

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_END_OF_REASONING = "</think>"


def mark(message: int, part: str) -> str:
    """Returns the mark for a part of a message: "text", "thought", or "call" and its number."""
    return f"padwise4f1c{message}{part}x9e"


def with_mark(text: str, mark: str, at: int | None = None) -> str:
    """Returns `text` with `mark` at `at`, or else before any whitespace that may be trimmed."""
    at = len(text.rstrip()) if at is None else at
    return text[:at] + mark + text[at:]


def text_of(message: Message) -> str | None:
    """Returns a message's content, or that of its last part of text. None means it has neither."""
    content = message.get("content")
    if isinstance(content, list):
        return next((part["text"] for part in reversed(content) if _has(part, "text")), None)
    return content if isinstance(content, str) else None


def with_text(message: Message, text: str) -> Message:
    """Returns `message` with `text` in place of its `text_of`."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": text}
    last = max(at for at, part in enumerate(content) if _has(part, "text"))
    parts = [part | {"text": text} if at == last else part for at, part in enumerate(content)]
    return message | {"content": parts}


def calls_of(message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []


def with_marked_calls(message: Message, number: int) -> Message:
    """Returns message `number` with a mark after the name of each function that it calls."""

    def marked(call: Any, mark: str) -> Any:
        if isinstance(call, dict) and _has(call.get("function"), "name"):
            return call | {"function": marked(call["function"], mark)}
        return call | {"name": call["name"] + mark} if _has(call, "name") else call

    calls = [marked(call, mark(number, f"call{at}")) for at, call in enumerate(calls_of(message))]
    return message | {"tool_calls": calls} if calls else message


def _has(value: Any, key: str) -> bool:
    return isinstance(value, dict) and isinstance(value.get(key), str)


def left_out(template: Template, chat: Chat, tools: Any) -> str | None:
    """Names the assistant's turn, tool call or last reasoning that the template does not write.

    Templates drop the reasoning of earlier turns on purpose, since the model will not see it again.
    """
    roles = [message["role"] for message in chat]
    last = max((at for at, role in enumerate(roles) if role in ("user", ASSISTANT)), default=None)
    marked, expected = list(chat), {}
    for number, message in enumerate(chat):
        if message["role"] != ASSISTANT:
            continue
        if number == last and (thinking := _with_marked_reasoning(message, number)) != message:
            expected[mark(number, "thought")] = f"the reasoning in message {number}"
            message = thinking
        if calls := calls_of(message):
            marks = (mark(number, f"call{at}") for at in range(len(calls)))
            expected |= dict.fromkeys(marks, f"a tool call in message {number}")
            message = with_marked_calls(message, number)
        elif (text := text_of(message)) and not text.isspace():
            expected[mark(number, "text")] = f"the assistant's turn in message {number}"
            message = with_text(message, with_mark(text, mark(number, "text")))
        marked[number] = message
    written = set(MARK.findall(template.text(marked, tools))) if expected else set()
    # A call without a name got no mark, so a mark counts only if the messages hold it.
    missing = (own for own in expected if own not in written and own in repr(marked))
    return next((expected[own] for own in missing), None)


def _with_marked_reasoning(message: Message, number: int) -> Message:
    """Marks reasoning, whether it has a key or a part of its own, or leads the content."""

    def marked(holder: Any) -> Any:
        keys = (key for key in _REASONING_KEYS if _has(holder, key) and holder[key].strip())
        changed = {key: with_mark(holder[key], mark(number, "thought")) for key in keys}
        return holder | changed if changed else holder

    message = dict(marked(message))
    if isinstance(message.get("content"), list):
        message = message | {"content": list(map(marked, message["content"]))}
    thought, end, answer = (text_of(message) or "").partition(_END_OF_REASONING)
    if end and thought.replace("<think>", "").strip():
        return with_text(message, with_mark(thought, mark(number, "thought")) + end + answer)
    return message

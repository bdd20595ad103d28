"""Turns Arrow strings into the exact token ids that the user's tokenizer would give."""

from padwise._text.chat.findings import ChatFindings
from padwise._text.encoder import EngineDiffers
from padwise._text.engine import engine_revision
from padwise._text.run import TaskRun
from padwise._text.task import ChatKeywords, Task, TextKeywords, chat_task, text_task

__all__ = [
    "ChatFindings",
    "ChatKeywords",
    "EngineDiffers",
    "Task",
    "TaskRun",
    "TextKeywords",
    "chat_task",
    "engine_revision",
    "text_task",
]

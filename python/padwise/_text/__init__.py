"""Arrow strings to Arrow ids, exactly as the user's tokenizer would give them."""

from padwise._text._encoder import EngineDiffers
from padwise._text._task import Task, TaskRun, chat_task, text_task, thread_count

__all__ = ["EngineDiffers", "Task", "TaskRun", "chat_task", "text_task", "thread_count"]

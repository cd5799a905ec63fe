"""The query role: words in, a number with its definition, window and query out."""

from opsagent.conversation.roles.query.answering import play

__all__ = ["play"]

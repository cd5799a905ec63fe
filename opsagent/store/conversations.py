"""Stores the memory of named conversations, by context, conversation and owner."""

import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from sqlite3 import Connection
from typing import NamedTuple

from opsagent.store.database import Database, StoreError
from opsagent.store.masked import Mask, masked_json

MAX_CONVERSATIONS = 100  # in each context; the demo's are counted separately
MAX_CHARACTERS = 1_000_000  # of one conversation; a large report has a tenth of that
_KEY = "context = ? AND demo = ? AND conversation = ?"


class ConversationKey(NamedTuple):
    context: str
    demo: bool
    name: str


class DatabaseMemoryStore:
    """One conversation's saved memory. If the store fails, it warns once and goes on unsaved."""

    def __init__(
        self, database: Database, key: ConversationKey, warn: Callable[[str], None], mask: Mask
    ) -> None:
        self._database, self._key, self._warn = database, key, warn
        self._masked = lru_cache(maxsize=16)(partial(masked_json, mask=mask))
        self._texts: dict[str, str] = {}
        self._read = self._warned = False
        try:
            with database.reading() as connection:
                rows = connection.execute(f"SELECT owner, text FROM shelves WHERE {_KEY}", key)
                self._texts, self._read = dict(rows), True
        except StoreError as error:
            self._fail(str(error))

    def load(self, owner: str) -> str | None:
        text = self._texts.get(owner)
        return text and self._masked(text)

    def save(self, texts: dict[str, str]) -> None:
        self._texts |= texts
        if not self._read:  # never overwrite a conversation that could not be read
            return
        if sum(map(len, self._texts.values())) > MAX_CHARACTERS:
            self._fail(f"It has over {MAX_CHARACTERS:,} characters. Start another.")
            return
        try:
            with self._database.writing() as connection:
                _replace(connection, self._key, self._texts)
        except StoreError as error:
            self._fail(str(error))

    def _fail(self, why: str) -> None:
        if not self._warned:
            self._warn(f"This conversation will not be remembered. {why}")
        self._warned = True


def _replace(connection: Connection, key: ConversationKey, texts: dict[str, str]) -> None:
    forget(connection, [key])
    now = time.time()
    connection.executemany(
        "INSERT INTO shelves (context, demo, conversation, owner, used, text) "
        "VALUES (?, ?, ?, ?, ?, ?)",
        [(*key, owner, now, text) for owner, text in texts.items()],
    )
    others = [other for other in last_used(connection, key.context) if other.demo == key.demo]
    forget(connection, [other for other in others if other != key][MAX_CONVERSATIONS - 1 :])


def last_used(connection: Connection, context: str | None) -> dict[ConversationKey, float]:
    """Return when each conversation was last used, latest first. None means every context."""
    rows = connection.execute(
        "SELECT context, demo, conversation, max(used) FROM shelves "
        "WHERE :context IS NULL OR context = :context GROUP BY 1, 2, 3 ORDER BY 4 DESC",
        {"context": context},
    )
    return {ConversationKey(place, bool(demo), name): used for place, demo, name, used in rows}


def mentioning(connection: Connection, ids: Sequence[str]) -> list[ConversationKey]:
    """Return the conversations that mention any of these incident ids."""
    rows = connection.execute("SELECT context, conversation, text FROM shelves WHERE NOT demo")
    wanted = set(ids)
    keys = (
        ConversationKey(context, False, name)
        for context, name, text in rows
        if not wanted.isdisjoint(re.findall(r"INC-\d{8}-\d+", text))
    )
    return list(dict.fromkeys(keys))


def forget(connection: Connection, keys: Sequence[ConversationKey]) -> None:
    connection.executemany(f"DELETE FROM shelves WHERE {_KEY}", keys)

"""Reads bodies within bounds: on each one's size and time, and on all that are held at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from opsagent.server.refusals import HttpError
from opsagent.util.text import one_line

Shape = TypeVar("Shape", bound=BaseModel)

_MAX_HELD_BYTES = 64 * 1024 * 1024
_BYTES_OF_A_REQUEST = 64 * 1024  # so that small ones are bounded too
_MAX_SECONDS = 30


class BodyReader:
    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def read(self, request: Request, most: int, fix: str) -> AsyncIterator[bytes]:
        too_large = HttpError(413, f"The body has over {most:,} bytes.", fix)
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        body = bytearray()
        self._held += _BYTES_OF_A_REQUEST
        try:
            try:
                async with asyncio.timeout(_MAX_SECONDS):
                    async for chunk in request.stream():
                        body += chunk
                        self._held += len(chunk)
                        if len(body) > most:
                            raise too_large
                        if self._held > _MAX_HELD_BYTES:
                            raise HttpError(429, "Too much is being sent.", "Send it again.")
            except TimeoutError:
                problem = f"The body did not arrive within {_MAX_SECONDS} s."
                raise HttpError(408, problem, "Send it again.") from None
            yield bytes(body)
        finally:
            self._held -= _BYTES_OF_A_REQUEST + len(body)


def parsed(body: bytes, shape: type[Shape]) -> Shape:
    """The message never repeats a value."""
    try:
        return shape.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
    field = one_line(".".join(map(str, fault["loc"])), 60)
    if fault["type"] == "extra_forbidden":
        problem = f"There is no field `{field}`."
    elif fault["type"] == "missing":
        problem = f"The body has no `{field}`."
    else:
        problem = f"{f'The field `{field}`' if field else 'The body'} is wrong: {fault['msg']}."
    others = ", ".join(f"`{name}`" for name in shape.model_fields if name != "question")
    raise HttpError(422, problem, f"Send a JSON object with `question`, and at most {others}.")

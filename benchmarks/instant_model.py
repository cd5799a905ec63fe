"""A loopback stand-in for OpenAI's API that answers every question at once."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from support import stand_ins


@dataclass
class InstantModel:
    address: str = ""
    # Random, so that finding it in the output proves that the stand-in was asked.
    answer: str = field(default_factory=lambda: f"answer-{secrets.token_hex(6)}")
    prompts: list[str] = field(default_factory=list)
    # Anything else that it was asked, as a server or as a proxy. None of it is passed on.
    strays: list[str] = field(default_factory=list)

    def respond(self, request: stand_ins.Request) -> None:
        if request.path != "/v1/chat/completions":
            self.strays.append(f"{request.command} {request.path}")
            request.answer(403, "only a stand-in")
            return
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        self.prompts.append(json.dumps(body["messages"]))
        message = {"role": "assistant", "content": self.answer}
        completion = {
            "id": "stand-in",
            "object": "chat.completion",
            "created": 0,
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
        }
        request.answer(200, completion, **{"Content-Type": "application/json"})


@contextmanager
def serving() -> Iterator[InstantModel]:
    # As a proxy it is asked to CONNECT, which the tests' handler would refuse without a record.
    stand_ins.Request.do_CONNECT = stand_ins.Request.do_GET
    model = InstantModel()
    with stand_ins.serving(model.respond) as model.address:
        yield model

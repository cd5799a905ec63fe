"""An OpenAI-compatible server that follows a script for each role, and keeps what it was sent."""

import json
import re
import threading
from dataclasses import dataclass

ROLES = {
    "You plan": "planner",
    "You are the log": "log-agent",
    "You are the metrics": "metric-agent",
    "You are the change": "change-agent",
    "You are the trace": "trace-agent",
    "You are the Kubernetes": "kubernetes-agent",
    "You sum up": "summary",
    "You route": "router",
    "You are reception": "reception",
    "You are the knowledge": "knowledge",
    "You are the query": "query",
    "You are the investigator": "investigator",
}


@dataclass
class Asked:
    role: str
    raw: bytes
    http: object

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def text(self):
        return "\n".join(str(message["content"] or "") for message in self.body["messages"])

    @property
    def tools(self):
        return {tool["function"]["name"] for tool in self.body.get("tools", ())}

    @property
    def results(self):
        """The tools' results, which a request that offers no tools retells as text."""
        turns = [m["content"] for m in self.body["messages"] if m["role"] == "tool"]
        return turns or re.findall(r"<tool_result>\n(.*?)\n</tool_result>", self.text, re.DOTALL)

    def id_of(self, pattern):
        """The id of the first evidence line that matches."""
        return re.search(rf"^(E\d+) (?=.*{pattern})", self.text, re.MULTILINE)[1]

    def sentence(self, text, *patterns):
        return {"text": text, "evidence": [self.id_of(pattern) for pattern in patterns]}


def message(content=None, **fields):
    """Return a step that answers with this message. Other steps are JSON content or functions."""
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    body = {"choices": [{"message": {"content": content, **fields}}], "usage": usage}
    return lambda asked: asked.http.answer(200, body)


def calling(name, **arguments):
    call = {"name": name, "arguments": json.dumps(arguments)}
    return message(tool_calls=[{"id": "c1", "type": "function", "function": call}])


def refusing(status, text, **headers):
    return lambda asked: asked.http.answer(status, {"error": {"message": text}}, **headers)


def plan(*tasks, services=()):
    """Return a planner's answer. Each task is an id, an agent, and the ids that it depends on."""
    entries = [
        {"id": id_, "agent": agent, "instruction": f"Look into {id_}.", "depends_on": needs}
        for id_, agent, *needs in tasks
    ]
    return {"services": services, "tasks": entries}


def sound_plan(asked):
    agents = re.findall(r"^- ([\w-]+-agent):", asked.text, re.MULTILINE)
    return plan(*((f"task-{number}", agent) for number, agent in enumerate(agents, 1)))


def restated(asked, about=""):
    """Return a model's statement that repeats and cites the first fact that matches `about`."""
    id_, service, statement = re.search(
        rf"^(E\d+) (\S+) \w+: ({about}.*)", asked.text, re.M
    ).groups()
    return {"text": f"In {service}, {statement}.", "evidence": [id_]}


def sound_finding(asked):
    return {"saw": [restated(asked)], "normal": [], "infers": []}


def sound_summary(asked):
    return {"conclusion": restated(asked, "error")}


SOUND = {"planner": sound_plan, "summary": sound_summary}


class ScriptedModel:
    def __init__(self):
        self.requests, self._scripts, self._faults = [], {}, []
        self._always = None
        self._lock = threading.Lock()

    def script(self, role, *steps):
        """Set the role's steps. One request more or fewer than these fails the test."""
        self._scripts[role] = list(steps)

    def always(self, step):
        self._always = step

    def asked(self, role):
        return [request for request in self.requests if request.role == role]

    def respond(self, http):
        raw = http.rfile.read(int(http.headers["Content-Length"]))
        system = json.loads(raw)["messages"][0]["content"]
        asked = Asked(next(r for start, r in ROLES.items() if system.startswith(start)), raw, http)
        try:
            with self._lock:
                self.requests.append(asked)
                script = self._scripts.get(asked.role)
                default = self._always or SOUND.get(asked.role, sound_finding)
                step = default if script is None else script.pop(0)
            while callable(step):
                step = step(asked)
            if step is not None:
                message(step if isinstance(step, str) else json.dumps(step))(asked)
        except (IndexError, TypeError, AttributeError, AssertionError) as error:
            self._faults.append(f"{asked.role}: {error!r} on\n{asked.text}")
            http.answer(418, "off script")

    def assert_played_out(self):
        assert not self._faults, "\n".join(self._faults)
        assert not any(self._scripts.values()), f"unused steps: {self._scripts}"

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
    "You translate": "translator",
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


def plan(*agents, services=(), operational=True):
    """Return a planner's answer, with a task for each of the agents."""
    tasks = [{"agent": agent, "instruction": f"Dig, {n}."} for n, agent in enumerate(agents, 1)]
    return {"operational": operational, "services": services, "tasks": tasks}


def sound_plan(asked):
    return plan(*re.findall(r"^- ([\w-]+-agent):", asked.text, re.MULTILINE)[:2])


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


def sound_translation(asked):
    """Keep each line's placeholders, and put a Chinese word in the place of each other word."""
    lines = re.findall(r"^(\d+)\. (.*)", asked.body["messages"][1]["content"], re.MULTILINE)
    words = r"(?<![{\w])[A-Za-z]+"
    return {"lines": [{"n": int(n), "text": re.sub(words, "词", text)} for n, text in lines]}


SOUND = {"planner": sound_plan, "summary": sound_summary, "translator": sound_translation}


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
                sound = SOUND | {"planner": self._sound_plan}
                default = self._always or sound.get(asked.role, sound_finding)
                step = default if script is None else script.pop(0)
            while callable(step):
                step = step(asked)
            if step is not None:
                message(step if isinstance(step, str) else json.dumps(step))(asked)
        except (IndexError, TypeError, AttributeError, AssertionError) as error:
            self._faults.append(f"{asked.role}: {error!r} on\n{asked.text}")
            http.answer(418, "off script")

    def _sound_plan(self, asked):
        """Give a task to each agent that has a script, and then to others while there is room."""
        agents = re.findall(r"^- ([\w-]+-agent):", asked.text, re.MULTILINE)
        first = sorted(agents, key=lambda agent: agent not in self._scripts)[:2]
        return plan(*(agent for agent in agents if agent in first))

    def assert_played_out(self):
        assert not self._faults, "\n".join(self._faults)
        assert not any(self._scripts.values()), f"unused steps: {self._scripts}"

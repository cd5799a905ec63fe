"""Loopback stand-ins for Slack, Jira and a webhook, which refuse what the real APIs forbid."""

import html
import json
import re
import threading
from base64 import b64encode
from contextlib import contextmanager

from tests.support.stand_ins import serving

SLACK_PATH = "/services/T0AAAAAAA/B0BBBBBBB/" + "s3cr3tPath" * 2
JIRA_USER, JIRA_TOKEN = "oncall@example.com", "jira-t0ken"


class RefusedError(Exception):
    pass


def require(condition, status, body):
    if not condition:
        raise RefusedError(status, body)


def units(text):
    return len(text.encode("utf-16-le")) // 2


def failing(status, body="", **headers):
    """Return a fault that gives this answer without doing the work."""
    return lambda request, act: request.answer(status, body, **headers)


def done_but(status=None):
    """Return a fault that does the work, then answers with this status or hangs up."""

    def fault(request, act):
        act()
        if status:
            request.answer(status, "")

    return fault


class StandIn:
    """A fake destination. Each of `faults` handles one request that would change something."""

    def __init__(self):
        self.url, self.requests, self.faults = "", [], []
        self._lock = threading.Lock()

    def respond(self, request):
        raw = request.rfile.read(int(request.headers["Content-Length"] or 0))
        self.requests.append(request)

        def act():
            with self._lock:
                try:
                    require(request.command == "POST", 405, "")
                    require(request.headers["Content-Type"] == "application/json", 415, "")
                    return self.handle(request, json.loads(raw))
                except RefusedError as refusal:
                    return refusal.args

        if self.faults and "/search" not in request.path:
            self.faults.pop(0)(request, act)
        else:
            status, body, *headers = act()
            request.answer(status, body, **dict(*headers))


class Slack(StandIn):
    def __init__(self):
        super().__init__()
        self.messages = []

    @property
    def environment(self):
        return {"OPSAGENT_SLACK_URL": self.url + SLACK_PATH}

    @property
    def texts(self):
        """All the text of each message."""
        return ["\n".join(one["text"] for one in text_objects(m)) for m in self.messages]

    def handle(self, request, message):
        require(request.path == SLACK_PATH, 404, "no_service")
        check_message(message)
        self.messages.append(message)
        return 200, "ok"


def text_objects(message):
    return [one for block in message["blocks"] for one in block.get("elements") or [block["text"]]]


def check_message(message):
    require(message.get("text"), 400, "no_text")
    require(0 < len(message["blocks"]) <= 50, 400, "invalid_blocks")
    for block in message["blocks"]:
        require(block["type"] in ("header", "section", "context"), 400, "invalid_blocks")
        require(len(block.get("elements", ())) <= 10, 400, "invalid_blocks")
        if block["type"] == "header":
            title = block["text"]
            require(title["type"] == "plain_text", 400, "invalid_blocks")
            require(units(title["text"]) <= 150, 400, "invalid_blocks")
    for one in text_objects(message):
        extra = {"plain_text": "emoji", "mrkdwn": "verbatim"}[one["type"]]
        require(one.keys() <= {"type", "text", extra}, 400, "invalid_blocks")
        require(0 < units(one["text"]) <= 3000, 400, "invalid_blocks")
    size = units(json.dumps(message["blocks"], ensure_ascii=False))
    require(size <= 13_000, 400, "msg_blocks_too_long")


def parsed_by_slack(message):
    """Return every mention and link that Slack could find, even if it parsed all the text."""
    texts = [message["text"], *(one["text"] for one in text_objects(message))]
    found = re.findall(r"<([^>|\n]*)[^>\n]*>|([@#]\w+|\w+://\S+|www\.\S+)", "\n".join(texts))
    return [html.unescape(marked or bare) for marked, bare in found]


class Jira(StandIn):
    def __init__(self, cloud):
        super().__init__()
        self.cloud, self.tickets = cloud, []
        self.lag = 0  # this many searches do not see the latest ticket
        self.screen = {"project", "issuetype", "summary", "description", "labels", "components"}
        self.required = {"summary"}

    @property
    def environment(self):
        own = {"URL": self.url, "PROJECT": "OPS", "TOKEN": JIRA_TOKEN}
        own |= {"USERNAME": JIRA_USER, "DEPLOYMENT": "cloud"} if self.cloud else {}
        return {f"OPSAGENT_JIRA_{name}": value for name, value in own.items()}

    def handle(self, request, body):
        basic = "Basic " + b64encode(f"{JIRA_USER}:{JIRA_TOKEN}".encode()).decode()
        known = request.headers["Authorization"] == (
            basic if self.cloud else f"Bearer {JIRA_TOKEN}"
        )
        api = "/rest/api/3" if self.cloud else "/rest/api/2"
        if self.cloud and re.fullmatch("/rest/api/[23]/search", request.path):
            return 410, {"errorMessages": ["The requested API has been removed."]}
        if request.path == api + ("/search/jql" if self.cloud else "/search"):
            if self.cloud and not known:  # Jira Cloud then searches anonymously
                return 200, {"issues": []}, {"X-Seraph-LoginReason": "AUTHENTICATED_FAILED"}
            require(known, 401, "<html>Unauthorized</html>")
            return 200, {"issues": self._search(body)}
        require(request.path == f"{api}/issue", 404, "<html>Not found</html>")
        require(known, 401, "<html>Unauthorized</html>")
        errors = self._errors(body["fields"])
        require(not errors, 400, {"errorMessages": [], "errors": errors})
        self.tickets.append(body["fields"])
        return 201, {"id": str(10_000 + len(self.tickets)), "key": f"OPS-{len(self.tickets)}"}

    def _search(self, body):
        form = r'project = "(\w+)" AND \(labels = "(\S+)" OR description ~ "\\"(\S+)\\""\) ORDER .*'
        project, label, phrase = re.fullmatch(form, body["jql"]).groups()
        unknown = f"The value '{project}' does not exist for the field 'project'."
        require(self.cloud or project == "OPS", 400, {"errorMessages": [unknown], "errors": {}})
        indexed = self.tickets[:-1] if self.lag else self.tickets
        self.lag -= bool(self.lag and self.tickets)
        return [
            {"id": str(10_000 + number)} | ({"key": f"OPS-{number}"} if body.get("fields") else {})
            for number, fields in enumerate(indexed, 1)
            if label in fields.get("labels", ()) or phrase in json.dumps(fields["description"])
        ][: body["maxResults"]]

    def _errors(self, fields):
        if fields["project"] != {"key": "OPS"}:
            return {"project": "valid project is required"}
        if fields["issuetype"] not in ({"name": "Task"}, {"name": "Bug"}, {"id": "10001"}):
            return {"issuetype": "Specify a valid issue type"}
        errors = {name: f"{name} is required." for name in self.required - fields.keys()}
        errors |= {name: f"Field '{name}' cannot be set." for name in fields.keys() - self.screen}
        return errors | text_errors(fields, self.cloud)


def text_errors(fields, cloud):
    errors, description = {}, fields["description"]
    if not 0 < units(fields["summary"]) < 255 or "\n" in fields["summary"]:
        errors["summary"] = "Summary must be one line of less than 255 characters."
    if any(" " in label or len(label) > 255 for label in fields.get("labels", ())):
        errors["labels"] = "The label contains spaces which is invalid."
    if not (is_adf(description) if cloud else isinstance(description, str)):
        errors["description"] = "Operation value is not of this version's format."
    elif units(json.dumps(description, ensure_ascii=False) if cloud else description) > 32_767:
        errors["description"] = "The entered text is too long."
    return errors


_CHILDREN = {
    "doc": {"paragraph", "heading", "bulletList", "rule"},
    "bulletList": {"listItem"},
    "listItem": {"paragraph"},
    "paragraph": {"text"},
    "heading": {"text"},
}


def is_adf(node, allowed=("doc",)):
    if not isinstance(node, dict) or node.get("type") not in allowed:
        return False
    if node["type"] == "text":
        marks = node.get("marks", ())
        return node["text"] and all(m == {"type": "strong"} or m["attrs"]["href"] for m in marks)
    if node["type"] == "rule":
        return len(node) == 1
    if node["type"] == "doc" and node.get("version") != 1:
        return False
    if node["type"] == "heading" and node["attrs"]["level"] not in range(1, 7):
        return False
    return node["content"] and all(is_adf(one, _CHILDREN[node["type"]]) for one in node["content"])


class Webhook(StandIn):
    path = "/hooks/ops/?key=Qu3ry%2Fs3cret"

    def __init__(self):
        super().__init__()
        self.received = []

    @property
    def environment(self):
        return {"OPSAGENT_WEBHOOK_URL": self.url + self.path}

    def handle(self, request, body):
        require(request.path == self.path, 404, f"Cannot POST {request.path}")
        self.received.append(body)
        return 204, ""


@contextmanager
def _running(stand_in):
    with serving(stand_in.respond) as stand_in.url:
        yield stand_in


def slack():
    """Run a fake Slack. Set its `environment`, then read its `messages` or `texts`."""
    return _running(Slack())


def jira(cloud=True):
    return _running(Jira(cloud))


def webhook():
    return _running(Webhook())

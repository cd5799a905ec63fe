"""Any receiver of JSON. It gets the report at least once, and a key by which to know a repeat."""

import json

from opsagent.publish.claim import PublishLock
from opsagent.publish.destination import Destination, Payload, Publication, PublishResult
from opsagent.publish.document import title_of
from opsagent.render import shared
from opsagent.render.markdown import as_markdown
from opsagent.render.shared import as_json
from opsagent.settings.connections import WebhookSettings
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line


class Webhook(Destination[WebhookSettings]):
    product, model = "Webhook", WebhookSettings

    def payload(self, parcel: Publication) -> Payload:
        report, outcome = parcel.report, parcel.outcome
        resolved = outcome if shared.resolution(outcome) else None
        # No key is `text`, which a chat's webhook would post with the mentions in its log lines.
        return {
            "schema_version": 1,
            "idempotency_key": self.mark(parcel),
            "title": one_line(title_of(report)),
            "link": parcel.page,
            "resolution": resolved and {"cause": resolved.cause, "fix": resolved.fix},
            "markdown": as_markdown(report, outcome),
            "report": json.loads(as_json(report)),
        }

    def deliver(
        self, parcel: Publication, claim: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        headers = {"Idempotency-Key": self.mark(parcel)}
        reply = self.post(self.settings.endpoint, self.payload(parcel), deadline, headers=headers)
        if reply.status >= 300:
            raise self.refusal(reply)
        return PublishResult()

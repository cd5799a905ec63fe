"""Slack's incoming webhook, which cannot be asked what it has received."""

import time

from opsagent.http.errors import HttpReply
from opsagent.publish.blocks import message_of
from opsagent.publish.claim import PublishLock
from opsagent.publish.destination import Destination, Payload, Publication, PublishResult
from opsagent.publish.errors import DeliveryUnknownError, PublishError
from opsagent.settings.connections import SlackSettings
from opsagent.util.concurrency import Deadline
from opsagent.util.units import MINUTE

_IN_SIGHT = 30 * MINUTE  # after which a message has scrolled away, and a new alert gets its own
_LOOK = "Look in the channel: the message is not sent twice on a guess."
_FIXES = {
    "channel_is_archived": "Unarchive the channel, or make a webhook for another.",
    "action_prohibited": "Ask the workspace's admin to let this webhook post.",
    "posting_to_general_channel_denied": "Make a webhook for another channel.",
}


class Slack(Destination[SlackSettings]):
    product, model = "Slack", SlackSettings

    def payload(self, parcel: Publication) -> Payload:
        return message_of(parcel.document)

    def why_no_news(self, parcel: Publication, claim: PublishLock) -> str | None:
        since = time.time() - _IN_SIGHT
        shown = (one for one in claim.kin if one.result is not None and (one.sent or 0) > since)
        if parcel.report.suspects and any(map(claim.receipt.began_with, shown)):
            return "the channel has just had a message about this cause"
        return None

    def deliver(
        self, parcel: Publication, claim: PublishLock, deadline: Deadline, again: bool
    ) -> PublishResult:
        if claim.receipt.sent and not again:
            raise DeliveryUnknownError(
                f"An earlier message to {self.where} may have arrived.", _LOOK
            )
        try:
            reply = self.post(self.settings.endpoint, self.payload(parcel), deadline, once=claim)
        except DeliveryUnknownError as error:
            raise DeliveryUnknownError(
                f"{error.problem} The message may have arrived.", _LOOK
            ) from None
        if reply.status >= 300:
            raise self.refusal(reply)
        if reply.opening != "ok":
            claim.note_sent(None)
            raise PublishError(
                f"{self.where} did not answer as an incoming webhook does; it sent: "
                f"{self.words_of(reply) or 'nothing'}.",
                self.fix_for(reply),
            )
        return PublishResult()

    def leaves_doubt(self, reply: HttpReply) -> bool:
        """With these two Slack itself says that it failed; the others come from a gateway."""
        return reply.status >= 500 and reply.status not in (500, 503)

    def fix_for(self, reply: HttpReply) -> str:
        return _FIXES.get(reply.opening) or (
            f"Check {self.setting('url')}: the whole address of an incoming webhook that has not "
            "been revoked."
        )

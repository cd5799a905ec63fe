"""What the status of a request says, in patterns that PromQL and Python read in any letter case."""

import re
from collections.abc import Mapping

# In HTTP, gRPC and spans.
SUCCEEDED = "[12]..|304|0|ok|success(ful)?|informational|.*_ok|.*unset"
# No failure, unless it takes the place of the successes, as a loop through a log-in page does.
_REDIRECTED = re.compile("(?!304)3..|redirection", re.IGNORECASE)
# The caller's mistake by the protocol, though a release that breaks log-ins answers just the same.
REJECTED = (
    "4..|client_error|1|cancell?ed|3|5|6|7|9|11|16|invalid_?argument|not_?found|already_?exists"
    "|permission_?denied|failed_?precondition|out_?of_?range|unauthenticated"
)
_NAMES_AN_OUTCOME = re.compile(
    r"(?i)(?:^|[_.])(?:status|statuscode|code|result|outcome|success|failed|error|exception"
    r"|classification|disposition|verdict)(?:$|_(?:code|class|type|name)$)"
)


def rejected_in(name: str) -> str:
    """The pattern of rejections for a metric, label or protocol of this name."""
    # gRPC's 0 is a success. An HTTP proxy's 0 is a request that got no response.
    return REJECTED if "rpc" in name.lower() else f"{REJECTED}|0"


def is_redirect(status_labels: Mapping[str, str]) -> bool:
    return any(map(_REDIRECTED.fullmatch, status_labels.values()))


def may_hold_an_outcome(label: str) -> bool:
    return bool(_NAMES_AN_OUTCOME.search(label))

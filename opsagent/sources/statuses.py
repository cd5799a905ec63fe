"""What the status of a request says, in patterns that PromQL and Python read in any letter case."""

import re

# Served or redirected, in HTTP, gRPC and spans.
SUCCEEDED = "[123]..|0|ok|success(ful)?|informational|redirection|.*_ok|.*unset"
# The caller's mistake by the protocol, though a release that breaks log-ins answers just the same.
REJECTED = (
    "4..|client_error|1|cancell?ed|3|5|6|7|9|11|16|invalid_?argument|not_?found|already_?exists"
    "|permission_?denied|failed_?precondition|out_?of_?range|unauthenticated"
)
_NAMES_AN_OUTCOME = re.compile(
    r"(?i)(?:^|[_.])(?:status|statuscode|code|result|outcome|success|failed|error|exception"
    r"|classification|disposition|verdict)(?:$|_(?:code|class|type|name)$)"
)


def may_hold_an_outcome(label: str) -> bool:
    return bool(_NAMES_AN_OUTCOME.search(label))

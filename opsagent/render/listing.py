"""The services for a terminal or a pipe: one line each, never folded."""

from rich.cells import cell_len

from opsagent.domain.checks import Listing

# One very long name should not push every other line off the screen.
_MAX_SERVICE_COLUMN_WIDTH = 40


def listing_text(listing: Listing, heading: bool) -> str:
    rows = [
        (
            service.name,
            ",".join(f"{realm}={value}" for realm, value in service.labels.items()) or "-",
            " ".join(service.signals) or "-",
        )
        for service in listing.services
    ]
    if heading and rows:
        rows.insert(0, ("SERVICE", "LABELS", "SIGNALS"))
    padded = (0, 1) if any(service.labels for service in listing.services) else (0,)
    widths = {
        column: min(
            _MAX_SERVICE_COLUMN_WIDTH, max((cell_len(row[column]) for row in rows), default=0)
        )
        for column in padded
    }
    return "".join(
        "".join(_cell(row[column], width) for column, width in widths.items()) + f"{row[-1]}\n"
        for row in rows
    )


def _cell(text: str, width: int) -> str:
    return text + " " * (max(0, width - cell_len(text)) + 2)

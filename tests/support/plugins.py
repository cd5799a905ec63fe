"""Plugins written to files, and packages that hold them."""

from textwrap import dedent, indent

_FRAME = """
from opsagent.plugin import *

{top}

class Mine(Agent):
    id = "{id}"
    description = "Look at something else."

    def sweep(self, assignment):
        return Finding(evidence=[fact()])

{body}

def fact(**fields):
    usual = dict(service="api", signal="other", measure="mood", statement="mood is fine",
                 before=1, during=1, unit="count", abnormal=False, query="mood()")
    return Evidence(**usual | fields)
"""


def plugin_file(folder, body="", top="", id_="my-agent", name="mine.py"):
    """Write a plugin. `body` goes at the end of its class, so it can override the methods."""
    text = _FRAME.format(top=dedent(top), id=id_, body=indent(dedent(body), "    "))
    (path := folder / name).write_text(text, "utf-8")
    return path


def package(folder, module, target="Mine"):
    """Make the module look installed to a process that has `folder` on its path."""
    (info := folder / f"{module}-1.2.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[opsagent.workers]\n{module} = {module}:{target}\n")

"""Extracts the examples from the docs, so that tests can run them as written."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language, *headings):
    """The page's code blocks in that language, or only those under the given `##` headings."""
    text = (DOCS / page).read_text("utf-8")
    if headings:
        sections = dict(part.split("\n", 1) for part in text.split("\n## "))
        text = "\n".join(sections[heading] for heading in headings)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def in_a_shell(script, **variables):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        env=os.environ | {"PATH": path, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )

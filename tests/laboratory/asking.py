"""Runs the installed command against a laboratory."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

COMMAND = Path(sysconfig.get_path("scripts")) / "opsagent"


def ask(lab, title, flags, settings="", *, metrics=True):
    """Run an investigation. Its report stays in the laboratory's folder, for debugging."""
    home = lab.folder / title.replace(" ", "-")
    home.mkdir()
    (home / "config.toml").write_text(settings)
    words = [COMMAND, "investigate", "is anything wrong?", *flags]
    words += ["--prometheus", lab.prometheus] if metrics else []
    # A starved machine must make the test slow, not the report degraded.
    words += ["--timeout", "600", "--format", "json", "--output", "report.json"]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OPSAGENT_", "OPENAI_"))}
    env["OPSAGENT_HOME"] = str(home)
    done = subprocess.run(words, env=env, cwd=home, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{home}: {done.stderr}"
    return json.loads((home / "report.json").read_text())


def explained(report):
    facts = [fact["statement"] for fact in report["evidence"] if fact["abnormal"]]
    return "\n".join([report["summary"], *facts, *(gap["text"] for gap in report["gaps"])])

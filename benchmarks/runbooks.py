"""Times `opsagent ask` on 2,000 runbooks: on the first run, once indexed, and after an edit."""

import os
import random
import resource
import statistics
import sys
import tempfile
from pathlib import Path

from processes import OPSAGENT, ROOT, compile_opsagent, measure, succeeded

DOCUMENTS, RUNS, MAX_SECONDS = 2000, 7, 1.0
QUESTIONS = ["what is our runbook for pool exhaustion?", "连接池耗尽怎么处理？"]


def write(folder: Path) -> None:
    """Write runbooks of the demo's shuffled paragraphs, so that each word is in many sections."""
    texts = [path.read_text("utf-8") for path in sorted(ROOT.glob("opsagent/demo/runbooks/*.md"))]
    paragraphs = [block for text in texts for block in text.split("\n\n")]
    titles = [block.lstrip("# ") for block in paragraphs if block.startswith("#")]
    bodies = [block for block in paragraphs if not block.startswith(("#", "---"))]
    rng = random.Random(1)
    for number in range(DOCUMENTS):
        blocks = [f"# Team {number}"]
        for title in rng.sample(titles, 5):
            blocks += [f"## {title}", *rng.sample(bodies, 5), f"Ticket t{rng.getrandbits(32)}."]
        path = folder / f"team-{number % 50}" / f"{number}.md"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n\n".join(blocks), "utf-8")


def ask(name: str, home: str, question: str, folder: Path, runs: int) -> float:
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OPSAGENT_", "OPENAI_"))}
    env |= {"OPSAGENT_HOME": home, "PYTHONPATH": os.pathsep.join([str(ROOT), f"{ROOT}/plugins"])}
    command = [OPSAGENT, "ask", question, "--runbooks", str(folder)]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = [succeeded(measure(command, home, env), name) for _ in range(runs)]
    cpu = (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / runs
    if not all(".md:" in run.output for run in done):
        sys.exit(f"{name}: no section was cited:\n{done[0].output}")
    wall = statistics.median(run.seconds for run in done)
    print(f"{name:22} wall {wall:.2f} s  CPU {cpu:.2f} s  peak {done[0].megabytes:.0f} MB")
    return wall


def main() -> int:
    compile_opsagent()
    with tempfile.TemporaryDirectory() as home:
        write(folder := Path(home, "runbooks"))
        megabytes = sum(path.stat().st_size for path in folder.rglob("*.md")) / 1e6
        print(f"{DOCUMENTS} documents, {megabytes:.1f} MB; load {os.getloadavg()[0]:.1f}")
        ask("first", home, QUESTIONS[0], folder, 1)
        indexed = [ask("indexed", home, question, folder, RUNS) for question in QUESTIONS]
        (folder / "team-0" / "0.md").write_text("# Rewritten\n\nNothing to do.\n")
        ask("after an edit", home, QUESTIONS[0], folder, 1)
        ask("the demo's runbooks", home, QUESTIONS[0], ROOT / "opsagent/demo/runbooks", RUNS)
    return int(max(indexed) > MAX_SECONDS)


if __name__ == "__main__":
    sys.exit(main())

"""Reads changes from a git repository, and assigns each to the services whose files it touched."""

import math
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from opsagent.plugin import ChangeKind, Context, Feed, SourceError, Span, Wanted, one_line
from opsagent_changes.model import ChangeRecord

_MAX_OUTPUT_BYTES = 16 * 2**20
# These keep a repository's own configuration from starting a program or reaching a server.
_SAFE_CONFIG = (
    "core.fsmonitor=false",
    f"core.hooksPath={os.devnull}",
    "log.showSignature=false",
    "protocol.allow=never",
    "i18n.logOutputEncoding=UTF-8",
    "diff.relative=false",
)
# A partial clone would fetch what it lacks. An empty list allows no protocol.
_SAFE_ENVIRONMENT = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "GIT_TERMINAL_PROMPT": "0"}

_MAX_COMMITS, _MAX_FILES = 500, 50
_MAX_TAGS, _MAX_TAGS_LISTED = 10, 1000
_MAX_FOLDER_DEPTH = 3  # a deeper folder is part of a service, such as its client for another
_NAMES_ONLY = ("--name-only", "-z", "--no-renames", "--no-ext-diff", "--no-textconv", "--no-color")
# No path starts with a slash, so no file's name can pass for a commit.
_COMMIT_HEADER = re.compile(r"\n?/([0-9a-f]+) (\d+) (.*)", re.DOTALL)
_TAG = re.compile(r"(?:(.*?)[-/@_])??(v?\d.*)")
_DOCUMENTATION_FILE = re.compile(r"(?i)\.(md|rst|adoc)$")


class _Tag(NamedTuple):
    time: int
    commit: str
    series: str  # "checkout" in checkout/v1.2.0
    version: str


@dataclass
class GitChanges(Feed[ChangeRecord]):
    repository: Path
    branch: str
    paths: Mapping[str, Sequence[str]]  # patterns by service; if empty, folder names are used

    def __post_init__(self) -> None:
        self.name = f"git in {self.repository}"

    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        return [*self._commits(wanted.span, context), *self._tags(wanted.span, context)]

    def _commits(self, span: Span, context: Context) -> Iterator[ChangeRecord]:
        """Yield the branch's commits. A merge counts as one, dated when it reached the branch."""
        arguments = ["log", "--first-parent", "-m", *_NAMES_ONLY, "--format=/%H %ct %s"]
        arguments += [f"--max-age={math.floor(span.start)}", f"--min-age={math.ceil(span.end)}"]
        arguments += [f"--max-count={_MAX_COMMITS}", "--end-of-options", self.branch, "--"]
        commits: list[tuple[re.Match[str], list[str]]] = []
        for entry in run_git(self.repository, arguments, context).split("\0"):
            if header := _COMMIT_HEADER.fullmatch(entry):
                commits.append((header, []))
            elif commits and (path := entry.removeprefix("\n")):
                commits[-1][1].append(path)
        if len(commits) >= _MAX_COMMITS:
            context.note_gap(f"Only the newest {_MAX_COMMITS} commits were read from {self.name}.")
        for header, files in commits:
            record = self._record(int(header[2]), header[1], description=header[3])
            yield from self._by_service(record, files)

    def _tags(self, span: Span, context: Context) -> Iterator[ChangeRecord]:
        """Yield the version tags, each compared with the previous tag of its series."""
        fields = "%(creatordate:unix) %(objectname) %(*objectname) %(refname:strip=2)"
        arguments = ["for-each-ref", "--sort=-v:refname", "--sort=-creatordate"]
        arguments += [f"--count={_MAX_TAGS_LISTED}", f"--format={fields}", "refs/tags"]
        tags = []
        for line in run_git(self.repository, arguments, context).split("\n")[:-1]:
            time, target, peeled, name = line.split(" ", 3)
            if time and (parts := _TAG.fullmatch(name)):
                tags.append(_Tag(int(time), peeled or target, parts[1] or "", parts[2]))
        recent = [n for n, tag in enumerate(tags) if span.start <= tag.time <= span.end]
        if len(recent) > _MAX_TAGS:
            context.note_gap(f"Only the newest {_MAX_TAGS} tags were read from {self.name}.")
        for n in recent[:_MAX_TAGS]:
            tag = tags[n]
            previous = next((older for older in tags[n + 1 :] if older.series == tag.series), None)
            since = [previous.commit] if previous else ["--root", "--no-commit-id"]
            listing = ["diff-tree", "-r", *_NAMES_ONLY, *since, tag.commit, "--"]
            files = run_git(self.repository, listing, context).split("\0")[:-1]
            record = self._record(
                tag.time, tag.commit, version=tag.version, previous=previous and previous.version
            )
            if tag.series in self.paths:
                yield record.model_copy(update={"service": tag.series})
            elif tag.series and not self.paths:
                yield record.model_copy(update={"hints": (tag.series.rpartition("/")[2],)})
            else:
                yield from self._by_service(record, files)

    def _record(self, time: int, commit: str, **extra: str | None) -> ChangeRecord:
        query = _display_command(self.repository, ["show", "--stat", commit[:12]])
        fields = {"time": time, "kind": ChangeKind.COMMIT, "commit": commit, "query": query}
        return ChangeRecord.model_validate({**fields, "witness": "git", **extra})

    def _by_service(self, record: ChangeRecord, files: list[str]) -> Iterator[ChangeRecord]:
        files = [path for path in files if not _DOCUMENTATION_FILE.search(path)]
        for service, patterns in self.paths.items():
            if touched := [path for path in files if _matches_any(path, patterns)]:
                update = {"service": service, "files": tuple(touched[:_MAX_FILES])}
                yield record.model_copy(update=update)
        if files and not self.paths:
            # A hint is a whole path, so that services/cart/payment/ names cart and not payment.
            folders = {"/".join(path.split("/")[:-1][:_MAX_FOLDER_DEPTH]) for path in files}
            repository = self.repository.resolve().name
            hints = tuple(f"{folder}/{repository}" for folder in sorted(folders))
            yield record.model_copy(update={"hints": hints, "files": tuple(files[:_MAX_FILES])})


def _matches_any(path: str, patterns: Sequence[str]) -> bool:
    globs = (pattern.removeprefix("./").strip("/") for pattern in patterns)
    return any(
        glob in ("", ".") or fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*")
        for glob in globs
    )


def run_git(repository: Path, arguments: Sequence[str], context: Context) -> str:
    """Run git in `repository` and return its output, within the deadline and a size limit."""
    command = ["git", "--no-pager", "--no-optional-locks", "-C", str(repository)]
    command += [word for setting in _SAFE_CONFIG for word in ("-c", setting)]
    with context.querying(f"git in {repository}", _display_command(repository, arguments)) as size:
        output, failure = _run_process([*command, *arguments], context)
        size["bytes"] = len(output)
        if len(output) > _MAX_OUTPUT_BYTES:
            problem = f"git gave over {_MAX_OUTPUT_BYTES // 2**20} MiB for {repository}."
            raise SourceError(problem, "Ask about a shorter window.")
        if failure is not None:
            problem = f"git could not read {repository}: {one_line(failure, 200).rstrip('.')}."
            raise SourceError(problem, "Check changes.repository and changes.branch.")
        return output.decode("utf-8", "replace")


def _run_process(command: list[str], context: Context) -> tuple[bytes, str | None]:
    """Return the command's output and, if it failed, the first line of its standard error."""
    # Variables such as GIT_DIR would point git at another repository.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    with tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=inherited | _SAFE_ENVIRONMENT,
            )
        except (OSError, ValueError) as error:
            fix = "Install git, or unset changes.repository."
            raise SourceError(f"Could not start git: {error}.", fix) from None
        with process:
            try:
                with context.deadline.aborting(process.kill):
                    output = process.stdout.read(_MAX_OUTPUT_BYTES + 1) if process.stdout else b""
                    if len(output) <= _MAX_OUTPUT_BYTES:
                        process.wait()
            finally:
                process.kill()
        context.deadline.check()
        errors.seek(0)
        message = errors.readline(1000).decode("utf-8", "replace")
        return output, message if process.returncode else None


def _display_command(repository: Path, arguments: Sequence[str]) -> str:
    return shlex.join(["git", "-C", str(repository), *arguments])

"""Changes from a git repository's commits and tags."""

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

_MAX_BYTES = 16 * 2**20
_SETTINGS = (
    "core.fsmonitor=false",
    f"core.hooksPath={os.devnull}",
    "log.showSignature=false",
    "protocol.allow=never",
    "i18n.logOutputEncoding=UTF-8",
    "diff.relative=false",
)
# A partial clone would fetch what it lacks. An empty list allows no protocol.
_VARIABLES = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "GIT_TERMINAL_PROMPT": "0"}

_MAX_COMMITS, _MAX_TAGS, _MAX_TAGS_LISTED, _MAX_FILES = 500, 10, 1000, 50
_FOLDERS_THAT_NAME = 3  # deeper ones are a service's own parts, such as its client of another
_NAMES_ONLY = ("--name-only", "-z", "--no-renames", "--no-ext-diff", "--no-textconv", "--no-color")
# No path starts with a slash, so no file's name can pass for a commit.
_HEADER = re.compile(r"\n?/([0-9a-f]+) (\d+) (.*)", re.DOTALL)
_TAG = re.compile(r"(?:(.*?)[-/@_])??(v?\d.*)")
_PROSE = re.compile(r"(?i)\.(md|rst|adoc)$")


def shown(repository: Path, arguments: Sequence[str]) -> str:
    return shlex.join(["git", "-C", str(repository), *arguments])


def git(repository: Path, arguments: Sequence[str], context: Context) -> str:
    command = ["git", "--no-pager", "--no-optional-locks", "-C", str(repository)]
    command += [word for setting in _SETTINGS for word in ("-c", setting)]
    with context.querying(f"git in {repository}", shown(repository, arguments)) as size:
        output, failure = _run([*command, *arguments], context)
        size["bytes"] = len(output)
        if len(output) > _MAX_BYTES:
            problem = f"git gave over {_MAX_BYTES // 2**20} MiB for {repository}."
            raise SourceError(problem, "Ask about a shorter window.")
        if failure is not None:
            problem = f"git could not read {repository}: {one_line(failure, 200).rstrip('.')}."
            raise SourceError(problem, "Check changes.repository and changes.branch.")
        return output.decode("utf-8", "replace")


def _run(command: list[str], context: Context) -> tuple[bytes, str | None]:
    """Its output, and what it said where it failed."""
    # GIT_DIR and its kin would point it at another repository.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    with tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=inherited | _VARIABLES,
            )
        except (OSError, ValueError) as error:
            fix = "Install git, or unset changes.repository."
            raise SourceError(f"Could not start git: {error}.", fix) from None
        with process:
            try:
                with context.deadline.aborting(process.kill):
                    output = process.stdout.read(_MAX_BYTES + 1) if process.stdout else b""
                    if len(output) <= _MAX_BYTES:
                        process.wait()
            finally:
                process.kill()
        context.deadline.check()
        errors.seek(0)
        said = errors.readline(1000).decode("utf-8", "replace")
        return output, said if process.returncode else None


class _Tag(NamedTuple):
    time: int
    commit: str
    series: str  # checkout, of checkout/v1.2.0
    version: str


@dataclass
class Commits(Feed[ChangeRecord]):
    repository: Path
    branch: str
    paths: Mapping[str, Sequence[str]]  # by service; with none, folders name the services

    def __post_init__(self) -> None:
        self.name = f"git in {self.repository}"

    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        return [*self._commits(wanted.span, context), *self._tags(wanted.span, context)]

    def _commits(self, span: Span, context: Context) -> Iterator[ChangeRecord]:
        """A merge stands for all that it brought in, at the time when it reached the branch."""
        arguments = ["log", "--first-parent", "-m", *_NAMES_ONLY, "--format=/%H %ct %s"]
        arguments += [f"--max-age={math.floor(span.start)}", f"--min-age={math.ceil(span.end)}"]
        arguments += [f"--max-count={_MAX_COMMITS}", "--end-of-options", self.branch, "--"]
        commits: list[tuple[re.Match[str], list[str]]] = []
        for entry in git(self.repository, arguments, context).split("\0"):
            if header := _HEADER.fullmatch(entry):
                commits.append((header, []))
            elif commits and (path := entry.removeprefix("\n")):
                commits[-1][1].append(path)
        if len(commits) >= _MAX_COMMITS:
            context.note_gap(f"Only the newest {_MAX_COMMITS} commits were read from {self.name}.")
        for header, files in commits:
            record = self._record(int(header[2]), header[1], description=header[3])
            yield from self._by_service(record, files)

    def _tags(self, span: Span, context: Context) -> Iterator[ChangeRecord]:
        fields = "%(creatordate:unix) %(objectname) %(*objectname) %(refname:strip=2)"
        arguments = ["for-each-ref", "--sort=-v:refname", "--sort=-creatordate"]
        arguments += [f"--count={_MAX_TAGS_LISTED}", f"--format={fields}", "refs/tags"]
        tags = []
        for line in git(self.repository, arguments, context).split("\n")[:-1]:
            time, own, tagged, name = line.split(" ", 3)
            if time and (parts := _TAG.fullmatch(name)):
                tags.append(_Tag(int(time), tagged or own, parts[1] or "", parts[2]))
        recent = [n for n, tag in enumerate(tags) if span.start <= tag.time <= span.end]
        if len(recent) > _MAX_TAGS:
            context.note_gap(f"Only the newest {_MAX_TAGS} tags were read from {self.name}.")
        for n in recent[:_MAX_TAGS]:
            tag = tags[n]
            last = next((one for one in tags[n + 1 :] if one.series == tag.series), None)
            since = [last.commit] if last else ["--root", "--no-commit-id"]
            listing = ["diff-tree", "-r", *_NAMES_ONLY, *since, tag.commit, "--"]
            files = git(self.repository, listing, context).split("\0")[:-1]
            record = self._record(
                tag.time, tag.commit, version=tag.version, previous=last and last.version
            )
            if tag.series in self.paths:
                yield record.model_copy(update={"service": tag.series})
            elif tag.series and not self.paths:
                yield record.model_copy(update={"hints": (tag.series.rpartition("/")[2],)})
            else:
                yield from self._by_service(record, files)

    def _record(self, time: int, commit: str, **more: str | None) -> ChangeRecord:
        query = shown(self.repository, ["show", "--stat", commit[:12]])
        fields = {"time": time, "kind": ChangeKind.COMMIT, "commit": commit, "query": query}
        return ChangeRecord.model_validate({**fields, "witness": "git", **more})

    def _by_service(self, record: ChangeRecord, files: list[str]) -> Iterator[ChangeRecord]:
        files = [path for path in files if not _PROSE.search(path)]
        for service, patterns in self.paths.items():
            if own := [path for path in files if any(_covers(one, path) for one in patterns)]:
                update = {"service": service, "files": tuple(own[:_MAX_FILES])}
                yield record.model_copy(update=update)
        if files and not self.paths:
            # By path, so that services/cart/payment/ is cart's and not payment's too.
            folders = {"/".join(path.split("/")[:-1][:_FOLDERS_THAT_NAME]) for path in files}
            hints = tuple(f"{one}/{self.repository.resolve().name}" for one in sorted(folders))
            yield record.model_copy(update={"hints": hints, "files": tuple(files[:_MAX_FILES])})


def _covers(pattern: str, path: str) -> bool:
    pattern = pattern.removeprefix("./").strip("/")
    return pattern in ("", ".") or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")

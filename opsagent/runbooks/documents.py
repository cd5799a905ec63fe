"""Finds runbook files, and splits each by its headings."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from opsagent.domain.events import Context
from opsagent.errors import SourceError
from opsagent.util.text import detect_encoding, one_line, printable

_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".text", ".rst")
_MAX_BYTES = 1_000_000  # some 300 pages: more is a dump, not a runbook

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n(?=[\w-]+ *[:=])(.*?\n)\1[ \t]*(?:\n|$)", re.S)
_FIELD = re.compile(r"^([\w-]+) *[:=](.*(?:\n[ \t-].*)*)", re.M)
_LABELS = ("title", "tags", "keywords", "alert", "alerts", "service", "services")
_FENCE = re.compile(r"[ \t]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}(?=[^`]*$)|~{3,}(?!~))")
_ATX = re.compile(r" {0,3}(#{1,6})(?:\s+|(?=[\u3400-\u9fff]))(\S.*)")
_UNDERLINE = re.compile(r" {0,3}(={2,}|-{2,})\s*$")
_NO_TITLE = re.compile(r"\s*$| {4}|\t|\s*(?:[-*+>|]|\d+[.)])\s|\s*[-=]{2}")
_PIECE = 2000  # characters; words further apart than this are not about one thing
_QUOTE = 3000  # characters, about a screen


@dataclass(frozen=True, slots=True)
class RunbookFile:
    path: str
    name: str  # as it is cited
    stamp: str  # changes whenever the file does


def files_in(folders: Sequence[Path], context: Context) -> list[RunbookFile]:
    """Each once, however many links lead to it. A folder may also be a single file."""
    seen: set[tuple[int, int]] = set()
    distinct = len({folder.name for folder in folders}) == len(folders)
    files: list[RunbookFile] = []
    for folder in folders:
        name = folder.name if distinct else str(folder)
        try:
            if folder.is_file():
                files.append(_file(str(folder), name, folder.stat()))
            else:
                os.scandir(folder).close()
                files += _walk(str(folder), f"{name}/" * (len(folders) > 1), seen, context)
        except OSError as error:
            raise SourceError(
                f"Cannot read the runbooks in {folder}: {error.strerror}.",
                "Check --runbooks, OPSAGENT_RUNBOOKS and the runbooks setting.",
            ) from None
    return files


def _walk(
    root: str, prefix: str, seen: set[tuple[int, int]], context: Context
) -> Iterator[RunbookFile]:
    waiting = [(root, prefix)]
    while waiting:
        context.deadline.check()
        folder, prefix = waiting.pop()
        try:
            if not _is_new(Path(folder).stat(), seen):
                continue
            entries = sorted(os.scandir(folder), key=lambda one: (one.is_symlink(), one.name))
        except OSError as error:
            context.note_gap(f"Skipped the runbooks in {folder}: {error.strerror}.")
            continue
        inner = []
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "node_modules":
                continue
            try:
                status = entry.stat()
            except OSError:  # a link to nowhere, or a file that has just gone
                continue
            wanted = stat.S_ISREG(status.st_mode) and entry.name.lower().endswith(_SUFFIXES)
            if stat.S_ISDIR(status.st_mode):
                inner.append((entry.path, f"{prefix}{entry.name}/"))
            elif wanted and _is_new(status, seen):
                yield _file(entry.path, prefix + entry.name, status)
        waiting += reversed(inner)


def _is_new(status: os.stat_result, seen: set[tuple[int, int]]) -> bool:
    known = (identity := (status.st_dev, status.st_ino)) in seen
    seen.add(identity)
    return not (known and status.st_ino)  # some file systems give every file the number 0


def _file(path: str, name: str, status: os.stat_result) -> RunbookFile:
    return RunbookFile(path, name, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def read(file: RunbookFile) -> tuple[str, str]:
    """Its text, and what is wrong with it, if anything is."""
    try:
        with Path(file.path).open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        return "", f"was skipped: {error.strerror}"
    if len(data) > _MAX_BYTES:
        return "", "was skipped: it is over 1 MB"
    encoding = detect_encoding(data, allow_gb18030=True)
    text = data.decode(encoding, errors="replace")
    if "\0" in text and text.count("\0") + text.count("\ufffd") > len(text) / 100:  # not a stray
        return "", "was skipped: it is not text"
    if encoding == "gb18030" and not text.isascii():
        return printable(text), "is not UTF-8, so it was read as GBK"
    return printable(text), "is not UTF-8, so some characters were lost" * ("\ufffd" in text)


@dataclass(frozen=True, slots=True)
class Section:
    headings: tuple[str, ...]  # those above it, then its own
    labels: str  # the file's name and front matter
    line: int
    body: str  # its own text
    quote: str  # and that of its subsections, as far as it fits
    last_line: int  # where the last piece in the quote starts


@dataclass(slots=True)
class _Block:
    level: int
    title: str
    line: int
    heading_lines: int = 0
    lines: list[str] = field(default_factory=list)


def split(text: str, name: str, mask: Callable[[str], str] = str) -> list[Section]:
    """`name` is the file's. Each block is masked alone, so that line numbers stay true."""
    front = _FRONT_MATTER.match(text)
    fields = {k.lower(): v.strip(" \"'") for k, v in _FIELD.findall(front[2] if front else "")}
    skipped = front[0].count("\n") if front else 0
    path = PurePosixPath(name)
    labels = mask(" ".join([str(path.parent / path.stem), *(fields.get(k, "") for k in _LABELS)]))
    # In plain text, # starts a shell's comment as often as a heading.
    plain = path.suffix.lower() in (".txt", ".text", ".rst")
    root, *blocks = _blocks(text[front.end() if front else 0 :].split("\n"), skipped, plain)
    root.title = fields.get("title") or path.stem
    titled = blocks and all(block.level > blocks[0].level for block in blocks[1:])
    if "".join(root.lines).strip() or not titled:
        root.level = blocks[0].level if titled else 0
        blocks.insert(0, root)
    above: list[_Block] = []
    pieces: list[tuple[tuple[str, ...], _Block]] = []
    for block in blocks:
        block.title = one_line(mask(block.title), 160)
        above = [*(one for one in above if one.level < block.level), block]
        pieces += [(tuple(one.title for one in above), piece) for piece in _pieces(block, mask)]
    flat, sections = [piece for _, piece in pieces], []
    for at, (headings, piece) in enumerate(pieces):
        quote, last_line = _quote(flat, at)
        if quote:
            body = "\n".join(piece.lines)
            sections.append(Section(headings, labels, piece.line, body, quote, last_line))
    return sections


def _fenced(lines: list[str]) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it belongs to a block of code."""
    fence = ""
    for line in lines:
        if fence:
            yield line, True
            if line.strip().startswith(fence) and not line.strip().strip(fence[0]):
                fence = ""
        else:
            fence = opening[1] if (opening := _FENCE.match(line)) else ""
            yield line, bool(fence)


def _blocks(lines: list[str], skipped: int, plain: bool) -> list[_Block]:
    blocks, may_be_title = [_Block(0, "", skipped + 1)], False
    for at, (line, is_code) in enumerate(_fenced(lines)):
        current, number = blocks[-1], skipped + at + 1
        heading = None if is_code else _ATX.match(line)
        if heading and not (plain and len(heading[1]) == 1 and at):
            title = re.sub(r"\s#+$", "", heading[2].rstrip())
            blocks.append(_Block(len(heading[1]), title, number, 1, [line]))
        elif may_be_title and (underline := _UNDERLINE.match(line)):
            title = current.lines.pop()
            level = 1 if "=" in underline[1] else 2
            blocks.append(_Block(level, title, number - 1, 2, [title, line]))
        else:
            # Under a paragraph of several lines, dashes are meant as a rule.
            starts = len(current.lines) == current.heading_lines or not current.lines[-1].strip()
            current.lines.append(line)
            may_be_title = starts and not is_code and not _NO_TITLE.match(line)
            continue
        may_be_title = False
    return blocks


def _pieces(block: _Block, mask: Callable[[str], str]) -> Iterator[_Block]:
    """A long block is cut between paragraphs, and inside one or in code only if it must be."""
    piece, size = _Block(block.level, block.title, block.line, block.heading_lines), 0
    for at, (line, is_code) in enumerate(_fenced(mask("\n".join(block.lines)).split("\n"))):
        between = size > _PIECE and not is_code and not piece.lines[-1].strip()
        for start in range(0, len(line) or 1, 2 * _PIECE):
            if between or size > 2 * _PIECE:
                yield piece
                piece, size, between = _Block(block.level, block.title, block.line + at), 0, False
            piece.lines.append(line[start : start + 2 * _PIECE])
            size += len(piece.lines[-1]) + 1
    yield piece


def _quote(pieces: list[_Block], at: int) -> tuple[str, int]:
    first = last = pieces[at]
    lines = first.lines[first.heading_lines :]
    for following in range(at + 1, len(pieces)):
        piece = pieces[following]
        if piece.heading_lines and piece.level <= first.level:
            break
        if any(map(str.strip, lines)) and sum(map(len, lines + piece.lines)) > _QUOTE:
            lines = [*lines, f"[It goes on at line {piece.line}.]"]
            break
        lines, last = lines + piece.lines, piece
    return re.sub(r"\A\s*\n", "", "\n".join(lines)).rstrip(), last.line

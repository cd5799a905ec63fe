"""Finds runbook files, and splits each by its headings."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from opsagent.domain.events import Context
from opsagent.errors import SourceError
from opsagent.util.text import one_line, printable

_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".text", ".rst")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030"]
_MAX_RUNBOOK_BYTES = 1_000_000  # about 300 pages; anything larger is a dump

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n(?=[\w-]+ *[:=])(.*?\n)\1[ \t]*(?:\n|$)", re.S)
_FIELD = re.compile(r"^([\w-]+) *[:=](.*(?:\n[ \t-].*)*)", re.M)
_LABEL_FIELDS = ("title", "tags", "keywords", "alert", "alerts", "service", "services")
_FENCE = re.compile(r"[ \t]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}(?=[^`]*$)|~{3,}(?!~))")
_HASH_HEADING = re.compile(r" {0,3}(#{1,6})(?:\s+|(?=[\u3400-\u9fff]))(\S.*)")
_UNDERLINE = re.compile(r" {0,3}(={2,}|-{2,})\s*$")
_NO_TITLE = re.compile(r"\s*$| {4}|\t|\s*(?:[-*+>|]|\d+[.)])\s|\s*[-=]{2}")
_PIECE_CHARACTERS = 2000  # words further apart than this are not about one thing
_MAX_QUOTE_CHARACTERS = 3000  # about one screen


@dataclass(frozen=True, slots=True)
class RunbookFile:
    path: str
    name: str  # as it is cited
    stamp: str  # changes whenever the file does


@dataclass(frozen=True, slots=True)
class Section:
    headings: tuple[str, ...]  # the parent headings, then its own
    labels: str  # the file's name and front matter
    line: int
    body: str  # without subsections
    quote: str  # with as much of the subsections as fits
    last_line: int  # where the last piece in the quote starts


@dataclass(slots=True)
class _Block:
    level: int
    title: str
    line: int
    heading_lines: int = 0
    lines: list[str] = field(default_factory=list)


def find_runbooks(folders: Sequence[Path], context: Context) -> list[RunbookFile]:
    """List each runbook once, however many links lead to it. A "folder" may be a single file."""
    seen: set[tuple[int, int]] = set()
    distinct = len({folder.name for folder in folders}) == len(folders)
    files: list[RunbookFile] = []
    for folder in folders:
        name = folder.name if distinct else str(folder)
        try:
            if folder.is_file():
                files.append(_runbook_file(str(folder), name, folder.stat()))
            else:
                os.scandir(folder).close()
                files += _walk(str(folder), f"{name}/" * (len(folders) > 1), seen, context)
        except OSError as error:
            raise SourceError(
                f"Cannot read the runbooks in {folder}: {error.strerror}.",
                "Check --runbooks, OPSAGENT_RUNBOOKS and the runbooks setting.",
            ) from None
    return files


def read_runbook(file: RunbookFile) -> tuple[str, str]:
    """Return the file's text, and a note on what is wrong with it or ""."""
    try:
        with Path(file.path).open("rb") as stream:
            data = stream.read(_MAX_RUNBOOK_BYTES + 1)
    except OSError as error:
        return "", f"was skipped: {error.strerror}"
    if len(data) > _MAX_RUNBOOK_BYTES:
        return "", "was skipped: it is over 1 MB"
    from charset_normalizer import from_bytes

    encoding = getattr(from_bytes(data, cp_isolation=_ENCODINGS).best(), "encoding", "utf_8")
    text = data.decode(encoding, errors="replace")
    if "\0" in text and text.count("\0") + text.count("\ufffd") > len(text) / 100:  # allow strays
        return "", "was skipped: it is not text"
    if encoding == "gb18030" and not text.isascii():
        return printable(text), "is not UTF-8, so it was read as GBK"
    return printable(text), "is not UTF-8, so some characters were lost" * ("\ufffd" in text)


def split_sections(text: str, name: str, mask: Callable[[str], str] = str) -> list[Section]:
    """Split the file called `name`. Blocks are masked one by one, so line numbers stay right."""
    front = _FRONT_MATTER.match(text)
    fields = {k.lower(): v.strip(" \"'") for k, v in _FIELD.findall(front[2] if front else "")}
    skipped = front[0].count("\n") if front else 0
    path = PurePosixPath(name)
    tags = (fields.get(key, "") for key in _LABEL_FIELDS)
    labels = mask(" ".join([str(path.parent / path.stem), *tags]))
    # In plain text, # starts a shell's comment as often as a heading.
    plain = path.suffix.lower() in (".txt", ".text", ".rst")
    root, *blocks = _blocks(text[front.end() if front else 0 :].split("\n"), skipped, plain)
    root.title = fields.get("title") or path.stem
    titled = blocks and all(block.level > blocks[0].level for block in blocks[1:])
    if "".join(root.lines).strip() or not titled:
        root.level = blocks[0].level if titled else 0
        blocks.insert(0, root)
    ancestors: list[_Block] = []
    pieces: list[tuple[tuple[str, ...], _Block]] = []
    for block in blocks:
        block.title = one_line(mask(block.title), 160)
        ancestors = [*(parent for parent in ancestors if parent.level < block.level), block]
        headings = tuple(parent.title for parent in ancestors)
        pieces += [(headings, piece) for piece in _pieces(block, mask)]
    flat, sections = [piece for _, piece in pieces], []
    for at, (headings, piece) in enumerate(pieces):
        quote, last_line = _quote(flat, at)
        if quote:
            body = "\n".join(piece.lines)
            sections.append(Section(headings, labels, piece.line, body, quote, last_line))
    return sections


def _walk(
    root: str, prefix: str, seen: set[tuple[int, int]], context: Context
) -> Iterator[RunbookFile]:
    pending = [(root, prefix)]
    while pending:
        context.deadline.check()
        folder, prefix = pending.pop()
        try:
            if not _is_new(Path(folder).stat(), seen):
                continue
            entries = sorted(os.scandir(folder), key=lambda item: (item.is_symlink(), item.name))
        except OSError as error:
            context.note_gap(f"Skipped the runbooks in {folder}: {error.strerror}.")
            continue
        subfolders = []
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "node_modules":
                continue
            try:
                status = entry.stat()
            except OSError:  # a link to nowhere, or a file that has just gone
                continue
            wanted = stat.S_ISREG(status.st_mode) and entry.name.lower().endswith(_SUFFIXES)
            if stat.S_ISDIR(status.st_mode):
                subfolders.append((entry.path, f"{prefix}{entry.name}/"))
            elif wanted and _is_new(status, seen):
                yield _runbook_file(entry.path, prefix + entry.name, status)
        pending += reversed(subfolders)


def _is_new(status: os.stat_result, seen: set[tuple[int, int]]) -> bool:
    known = (identity := (status.st_dev, status.st_ino)) in seen
    seen.add(identity)
    return not (known and status.st_ino)  # some file systems give every file the number 0


def _runbook_file(path: str, name: str, status: os.stat_result) -> RunbookFile:
    return RunbookFile(path, name, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def _mark_code(lines: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield each line, and whether it is in a fenced code block."""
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
    for at, (line, is_code) in enumerate(_mark_code(lines)):
        current, number = blocks[-1], skipped + at + 1
        heading = None if is_code else _HASH_HEADING.match(line)
        if heading and not (plain and len(heading[1]) == 1 and at):
            title = re.sub(r"\s#+$", "", heading[2].rstrip())
            blocks.append(_Block(len(heading[1]), title, number, 1, [line]))
        elif may_be_title and (underline := _UNDERLINE.match(line)):
            title = current.lines.pop()
            level = 1 if "=" in underline[1] else 2
            blocks.append(_Block(level, title, number - 1, 2, [title, line]))
        else:
            # Under a paragraph of several lines, dashes are a horizontal rule.
            starts = len(current.lines) == current.heading_lines or not current.lines[-1].strip()
            current.lines.append(line)
            may_be_title = starts and not is_code and not _NO_TITLE.match(line)
            continue
        may_be_title = False
    return blocks


def _pieces(block: _Block, mask: Callable[[str], str]) -> Iterator[_Block]:
    """Cut a long block between paragraphs, and inside a paragraph or code only if necessary."""
    piece, size = _Block(block.level, block.title, block.line, block.heading_lines), 0
    for at, (line, is_code) in enumerate(_mark_code(mask("\n".join(block.lines)).split("\n"))):
        between = size > _PIECE_CHARACTERS and not is_code and not piece.lines[-1].strip()
        for start in range(0, len(line) or 1, 2 * _PIECE_CHARACTERS):
            if between or size > 2 * _PIECE_CHARACTERS:
                yield piece
                piece, size, between = _Block(block.level, block.title, block.line + at), 0, False
            piece.lines.append(line[start : start + 2 * _PIECE_CHARACTERS])
            size += len(piece.lines[-1]) + 1
    yield piece


def _quote(pieces: list[_Block], at: int) -> tuple[str, int]:
    first = last = pieces[at]
    lines = first.lines[first.heading_lines :]
    for following in range(at + 1, len(pieces)):
        piece = pieces[following]
        if piece.heading_lines and piece.level <= first.level:
            break
        too_long = sum(map(len, lines + piece.lines)) > _MAX_QUOTE_CHARACTERS
        if too_long and any(map(str.strip, lines)):
            lines = [*lines, f"[It goes on at line {piece.line}.]"]
            break
        lines, last = lines + piece.lines, piece
    return re.sub(r"\A\s*\n", "", "\n".join(lines)).rstrip(), last.line

"""Replaces a file so that a failure leaves the old one whole."""

import errno
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

# The folder takes no new file, or the file is a mount point; but it may still be writable.
_CANNOT_SWAP = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.EXDEV)
_MAX_LINKS = 40


def replace_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, keeping its links, owner and permissions. Raises `OSError`."""
    try:
        old = path.stat()
    except FileNotFoundError:
        _swap(path.resolve(), content, None)
        return
    if not stat.S_ISREG(old.st_mode) or _is_descriptor(path):
        path.write_bytes(content)
        return
    os.close(os.open(path, os.O_WRONLY))  # a rename would ignore that the file is read-only
    if old.st_nlink == 1:
        try:
            _swap(path.resolve(), content, old)
            return
        except OSError as error:
            if error.errno not in _CANNOT_SWAP:
                raise
    _overwrite(path, content, old.st_size)


def _is_descriptor(path: Path) -> bool:
    """Whether the path leads to an open file, as /dev/stdout does. Its holder needs that file."""
    for _ in range(_MAX_LINKS):
        folder = path.parent.resolve()
        if folder.name == "fd" and folder.parts[1] in ("dev", "proc"):
            return True
        if not path.is_symlink():
            break
        path = folder / path.readlink()
    return False


def _swap(target: Path, content: bytes, old: os.stat_result | None) -> None:
    """Write a new file beside the target, and rename it once it is on the disk."""
    staged = target.with_name(f".opsagent-{secrets.token_hex(8)}.part")
    mode = 0o600 if old else 0o666
    try:
        with open(staged, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                _copy_access(target, old, staged)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(target)
    finally:
        with suppress(OSError):
            staged.unlink()


def _copy_access(source: Path, old: os.stat_result, staged: Path) -> None:
    new = staged.stat()
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        os.chown(staged, old.st_uid, old.st_gid)
    staged.chmod(stat.S_IMODE(old.st_mode))
    with suppress(OSError, AttributeError):  # access control lists, where the system has them
        for name in os.listxattr(source):
            os.setxattr(staged, name, os.getxattr(source, name))


def _overwrite(path: Path, content: bytes, old_size: int) -> None:
    """Write in place. The part that needs new space goes first, as only that can be undone."""
    with os.fdopen(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
        try:
            _write_at(file.fileno(), old_size, content[old_size:])
        except OSError:
            file.truncate(old_size)
            raise
        _write_at(file.fileno(), 0, content[:old_size])
        file.truncate(len(content))


def _write_at(descriptor: int, offset: int, content: bytes) -> None:
    os.lseek(descriptor, offset, os.SEEK_SET)
    while content:
        content = content[os.write(descriptor, content) :]
    os.fsync(descriptor)

"""Atomic writes, and recognising files. After a crash there is the old file or the new one, never a partial one."""

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hvdlm.common.errors import UserError

PARTIAL = ".partial"

_LFS_POINTER = b"version https://git-lfs."


@contextmanager
def atomic(path: Path, before_rename: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a temporary name beside `path`. The file or directory made there is synced, then renamed."""
    path = path.resolve()  # a link is written through, not replaced
    temporary, old = partial_name(path), partial_name(path)
    try:
        yield temporary
        for part in [*temporary.rglob("*"), temporary] if temporary.is_dir() else [temporary]:
            _sync(part)
        before_rename()
        _copy_permissions(path, temporary)
        if path.is_dir() and temporary.is_dir():  # a rename replaces only files and empty directories
            path.rename(old)
        os.replace(temporary, path)
        _sync(path.parent)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write names no file
        raise
    finally:
        remove(temporary)
        if path.exists():
            remove(old)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the group and the mode of the file or directory that it replaces, if there is one."""
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    for part in new.iterdir() if new.is_dir() else []:
        _copy_permissions(old / part.name, part)
    with suppress(OSError):  # the user may not be in that group, and some file systems have neither groups nor modes
        os.chown(new, -1, old.stat().st_gid)
    with suppress(OSError):
        shutil.copymode(old, new)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def json_line(row: Mapping[str, Any]) -> str:
    """Format one line of JSONL. NaN and infinity become null, since JSON cannot represent them."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    return json.dumps(finite) + "\n"


def head_of(path: Path, size: int = 4096) -> bytes:
    """A file's first bytes, by which most kinds are recognised."""
    with open(path, "rb") as file:
        return file.read(size)


def refuse_lfs_pointer(path: Path) -> None:
    """A repository that was cloned without Git LFS has small text files in the place of its large ones."""
    if path.is_file() and head_of(path, len(_LFS_POINTER)) == _LFS_POINTER:
        raise UserError(
            f"{path} is only a Git LFS pointer to the real file; install Git LFS, and run "
            "`git lfs install && git lfs pull` in the cloned folder"
        )

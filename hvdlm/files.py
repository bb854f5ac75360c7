"""Writing files so that a crash leaves the old state or the new one, never a part."""

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from hvdlm.errors import UserError

PARTIAL = ".partial"


@contextmanager
def atomic(path: Path, before_rename: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a temporary name beside `path`. The file or flat directory made there is synced, then renamed."""
    path = path.resolve()  # a link is written through, not replaced
    temporary = partial_name(path)
    try:
        yield temporary
        for part in [*temporary.iterdir(), temporary] if temporary.is_dir() else [temporary]:
            _sync(part)
        before_rename()
        os.replace(temporary, path)
        _sync(path.parent)
    finally:
        remove(temporary)


class Output:
    """A file that takes long to make. If another process writes it meanwhile, that one wins."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._found = self._identity()

    def written(self) -> AbstractContextManager[Path]:
        return atomic(self.path, self._require_unchanged)

    def _identity(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path.exists() else None
        return (status.st_ino, status.st_mtime_ns) if status else None

    def _require_unchanged(self) -> None:
        if self._identity() != self._found:
            raise UserError(f"another process wrote {self.path} meanwhile, and its file is kept; choose another name")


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


def prepare_output(path: Path, replace: bool = False) -> None:
    """Refuse an output that cannot or should not be written, before the work that would fill it."""
    if not path.name or path.parent in (Path("/dev"), Path("/dev/fd")) or path.is_fifo() or path.is_char_device():
        raise UserError(f"cannot write {path}: name a regular file, or a new directory")
    if path.exists() and not replace and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} exists already, and is kept; name a new output")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = partial_name(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; choose a directory that you can write to") from error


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
    """With null for numbers that JSON lacks."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    return json.dumps(finite) + "\n"

"""Stored emissions, read one utterance at a time. Nothing is unpickled."""

import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hvdlm.common import files
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Kind

_WHAT_WE_READ = (
    "hvdlm reads emissions as .npz or safetensors with an array for each utterance id, or as a folder of .npy files. "
    "For audio, pass --recogniser"
)
_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"
#: Marks the archives that `save` wrote, since others may be a user's only copy of something else.
_COMMENT = b"hvdlm emissions"


def _is_ours(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _COMMENT


EMISSIONS = Kind("a file of emissions that hvdlm saved", _is_ours)


class Emissions(Mapping[str, Any]):
    def __init__(self, path: str) -> None:
        self._path = path
        self._keys, self._read = _opened(Path(path))
        if not self._keys:
            raise UserError(f"{path} holds no emissions; {_WHAT_WE_READ}")
        require_ids(self._keys, path)

    def __getitem__(self, name: str) -> Any:
        key = self._keys[name]
        try:
            return self._read(key)
        except MemoryError:
            raise
        except Exception as error:  # each reader has its own
            raise _unreadable(f"{name} in {self._path}", error) from error

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _opened(path: Path) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """Each utterance's key, and what reads one."""
    if not path.exists():
        raise UserError(f"{path} does not exist; check the path")
    if path.is_dir():
        return files_by_id(path, {".npy"}), np.load
    if not path.is_file():
        raise UserError(f"{path} is a pipe, and emissions are read in any order; give a file")
    files.refuse_lfs_pointer(path)
    head = files.head_of(path, 9)
    try:
        if head.startswith(_NPY):
            return {path.stem: path}, np.load
        if head.startswith(_ZIP) and not any(name.endswith(".pkl") for name in _names_in(path)):
            archive = np.load(path)
            return {name: name for name in archive.files}, archive.__getitem__
        if head[8:] == b"{":
            from hvdlm.checkpoint.tensors import read_tensors

            tensors = read_tensors(path)
            return {name: name for name in tensors}, tensors.__getitem__
    except Exception as error:
        raise _unreadable(str(path), error) from error
    is_pickle = head.startswith((_ZIP, b"\x80"))
    raise UserError(
        f"{path} {'is a pickle, which could run code' if is_pickle else 'is of another kind'}; {_WHAT_WE_READ}"
    )


def _names_in(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _unreadable(name: str, error: Exception) -> UserError:
    if "allow_pickle" in str(error):
        return UserError(f"{name} is a pickle, which could run code; save each utterance as an array of floats")
    return UserError(f"{name} is truncated or damaged ({str(error)[:100]}); save or copy it again")


def files_by_id(folder: Path, suffixes: set[str]) -> dict[str, Path]:
    """A file's name without its suffix is its id. Subfolders count, and hidden files do not."""
    found: dict[str, Path] = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() in suffixes and found.setdefault(path.stem, path) != path:
                raise UserError(f"{found[path.stem]} and {path} would have the same id; rename or remove one")
    return found


def require_ids(names: Iterable[str], path: str) -> None:
    if odd := [name for name in names if name.split() != [name] or not name.isprintable()]:
        raise UserError(f"{odd[0]!r} in {path} cannot be an utterance's id, which is one printable word; rename it")


def save(path: Path, emissions: Iterable[tuple[str, ArrayLike]]) -> None:
    """As `.npz`. NumPy's own function wants all of them in memory."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = _COMMENT
        for name, table in emissions:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, table)

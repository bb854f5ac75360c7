"""Reading the HDF5 corpus. docs/data.md describes its layout."""

import errno
import hashlib
import json
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from numpy.typing import NDArray

from hvdlm.common import files
from hvdlm.common.errors import UserError, no_address_space, remedy
from hvdlm.common.outputs import Kind
from hvdlm.text import loading
from hvdlm.text.documents import START
from hvdlm.text.form import Form
from hvdlm.text.tokenizer import Encoded, Tokenizer

FORMAT = "hvdlm-corpus"
VERSION = 3
TOTALS = ("words", "bytes", "unknown", "longest")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_BLOCK = 1 << 22
#: A corpus is sampled in this many evenly spaced stretches, of this many tokens each.
_STRETCHES = _STRETCH = 256


def is_hdf5(path: str | Path) -> bool:
    if not os.path.isfile(path):  # a pipe would lose what we read
        return False
    with open(path, "rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


@contextmanager
def open_hdf5(path: str | Path) -> Iterator[tuple[h5py.File, BinaryIO]]:
    """Open through a Python file, which takes no lock: many cluster file systems have none."""
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist; check the path, or make the corpus with hvdlm-dump")
    if os.path.isfile(path) and not os.path.getsize(path):
        raise _empty(path)
    if not is_hdf5(path):
        files.refuse_lfs_pointer(Path(path))
        raise UserError(f"{path} is not an HDF5 corpus; make one from text with `hvdlm-dump TEXT OUT.h5`")
    with open(path, "rb") as raw:
        try:
            with h5py.File(raw, "r") as file:
                yield file, raw
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            if isinstance(error, OSError) and error.errno == errno.ENOMEM:
                raise no_address_space(path) from error
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # the system's, not h5py's
                raise UserError(f"cannot read {path}: {error.strerror}; {remedy(error)}") from error
            raise damaged(path) from error


def _is_corpus(path: Path) -> bool:
    """A damaged HDF5 file counts as one, since the remedy for it is to dump it again."""
    try:
        with open_hdf5(path) as (file, _):
            return str(file.attrs.get("format")) == FORMAT
    except UserError:
        return is_hdf5(path)


CORPUS = Kind("an hvdlm corpus", _is_corpus)


class Overwritten(UserError):
    """A corpus was overwritten while in use. Everything read before this error is valid."""


def _empty(path: str | Path) -> UserError:
    return UserError(f"{path} is empty; make a corpus from text with `hvdlm-dump TEXT OUT.h5`")


def damaged(path: str | Path) -> UserError:
    return UserError(f"{path} is truncated or damaged; copy or dump it again")


def fingerprint(tokenizer: str, offsets: str, tokens: str) -> str:
    """A corpus's fingerprint, computed from the SHA-256 digests of its three parts."""
    return hashlib.sha256(f"{tokenizer}:{offsets}:{tokens}".encode()).hexdigest()


def totals_checksum(corpus_fingerprint: str, totals: Sequence[int]) -> str:
    """The totals have their own checksum, so that the same text has the same fingerprint in every format version."""
    return hashlib.sha256(json.dumps([corpus_fingerprint, *totals]).encode()).hexdigest()


@lru_cache(maxsize=1)
def _one_copy(data: bytes) -> bytes:
    return data


class Corpus:
    """A memory-mapped corpus. Sentence i is `tokens[offsets[i]:offsets[i + 1]]`, its end symbol included."""

    def __init__(self, path: str | Path) -> None:
        self.path = str(path)
        with open_hdf5(path) as (file, raw):
            _check_format(file, self.path)
            self.fingerprint = str(file.attrs["fingerprint"])
            self.words, self.bytes, self.unknown, self.longest = totals = [int(file.attrs[name]) for name in TOTALS]
            has_checksum = file.attrs["format_version"] > 1
            if has_checksum and file.attrs["totals_checksum"] != totals_checksum(self.fingerprint, totals):
                raise UserError(f"{path} is damaged: its attributes {', '.join(TOTALS)} were changed; dump it again")
            self._tokenizer = json.loads(file["tokenizer"].attrs["header"]), _one_copy(file["tokenizer"][()].tobytes())
            self._map = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
            self._descriptor = os.dup(raw.fileno())
            weakref.finalize(self, os.close, self._descriptor)
            self._written = os.fstat(self._descriptor).st_mtime_ns
            has_documents = file.attrs["format_version"] > 2
            arrays = ["offsets", "tokens", *["documents"] * int(has_documents)]
            self._starts = {name: file[name].id.get_offset() for name in arrays}
            if None in self._starts.values():
                raise UserError(f"{path} was repacked or compressed and cannot be mapped; use the dump's own file")
            self.offsets: NDArray[np.int64] = self._view(file["offsets"])
            self.tokens: NDArray[Any] = self._view(file["tokens"])
            #: The first sentence of each document, and then the number of sentences. Older files do not store it.
            self.documents: NDArray[np.int64] | None = self._view(file["documents"]) if has_documents else None
            self.documents_checksum = str(file.attrs["documents_checksum"]) if has_documents else None
            if len(self.offsets) == 1:
                raise _empty(path)
            if len(self.offsets) < 2 or self.offsets[-1] != len(self.tokens):
                raise damaged(path)
            if self.documents is not None and (len(self.documents) < 2 or self.documents[-1] != len(self)):
                raise damaged(path)

    def _view(self, dataset: h5py.Dataset) -> NDArray[Any]:
        return np.frombuffer(self._map, dataset.dtype, len(dataset), dataset.id.get_offset())

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def file_size(self) -> int:
        return len(self._map)

    @property
    def document_count(self) -> int | None:
        return None if self.documents is None else len(self.documents) - 1

    def require_documents(self, wanted_by: str) -> NDArray[np.int64]:
        if self.documents is None:
            raise UserError(
                f"{self.path} is from an older hvdlm, and does not store the documents that {wanted_by} needs; "
                f"dump its text again, with --tokenizer {self.path}"
            )
        return self.documents

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            return loading.restore(*self._tokenizer)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # each tokenizer library has its own
            raise damaged(self.path) from error

    @cached_property
    def sample(self) -> list[str]:
        """The text of sentences, and of parts of sentences, from all over the corpus."""
        self.check_unchanged()
        spacing = max(_STRETCH, len(self.tokens) // _STRETCHES)
        texts = []
        for start in range(0, len(self.tokens), spacing):
            stretch = self.tokens[start : start + _STRETCH]
            parts = np.split(stretch, np.flatnonzero(stretch == self.tokenizer.ids.eos))
            try:
                texts += [self.tokenizer.decode(part.tolist()) for part in parts]
            except IndexError as error:  # an id beyond the vocabulary
                raise damaged(self.path) from error
        return texts

    @cached_property
    def form(self) -> Form:
        return Form.of_text(self.sample)

    def count_longer(self, length: int) -> int:
        if self.longest <= length:
            return 0
        starts = range(0, len(self), 1 << 20)
        return sum(int(np.count_nonzero(np.diff(self.offsets[i : i + (1 << 20) + 1]) > length)) for i in starts)

    def expect_random_access(self) -> None:
        self._map.madvise(mmap.MADV_RANDOM)

    def keep_in_memory(self) -> None:
        self.offsets = self.offsets.copy()
        self.tokens = self.tokens.copy()
        self.documents = None if self.documents is None else self.documents.copy()

    def verify(self) -> None:
        """Read the whole file and check it against its fingerprint. This also fills the page cache."""
        if not self._is_whole():
            raise damaged(self.path)

    def check_unchanged(self) -> None:
        """Call this before reading: a file overwritten in place would give wrong tokens or a bus error."""
        now = os.fstat(self._descriptor)
        if now.st_mtime_ns != self._written and (now.st_size != self.file_size or not self._is_whole()):
            raise Overwritten(
                f"{self.path} was overwritten while in use. No step was trained on the new content; put the old one "
                "back, and resume. To replace a corpus safely, write another file and rename it, as hvdlm-dump does"
            )
        self._written = now.st_mtime_ns

    def _is_whole(self) -> bool:
        digests = self._digest("offsets", self.offsets), self._digest("tokens", self.tokens)
        if self.documents is not None and self._digest("documents", self.documents) != self.documents_checksum:
            return False
        return fingerprint(self.tokenizer.fingerprint, *digests) == self.fingerprint

    def _digest(self, name: str, array: NDArray[Any]) -> str:
        """Of what the file holds now in the place of this array."""
        digest = hashlib.sha256()
        for done in range(0, array.nbytes, _BLOCK):
            digest.update(os.pread(self._descriptor, min(array.nbytes - done, _BLOCK), self._starts[name] + done))
        return digest.hexdigest()

    def blocks(self, part: int = 0, parts: int = 1, tokens: int = 1 << 16) -> Iterator[Encoded]:
        """Split the corpus into `parts` shares with equal token counts, and yield share number `part` in blocks.

        Words, bytes and unknowns are stored as totals only, so the corpus's first block carries them all.
        """
        self.check_unchanged()
        bounds = [len(self.tokens) * k // parts for k in (part, part + 1)]
        first, last = map(int, np.searchsorted(self.offsets, bounds))
        while first < last:
            self.check_unchanged()
            end = min(last, int(np.searchsorted(self.offsets, self.offsets[first] + tokens)))
            offsets = self.offsets[first : end + 1]
            totals = (0, 0, 0) if first else (self.words, self.bytes, self.unknown)
            ids = self.tokens[offsets[0] : offsets[-1]].astype(np.int32)
            yield Encoded(ids, np.diff(offsets), *totals, starts=self._starts_among(first, end))
            first = end

    def _starts_among(self, first: int, end: int) -> list[int] | None:
        if self.documents is None:
            return None
        return (self.documents[slice(*np.searchsorted(self.documents, [first, end]))] - first).tolist()

    def is_in_form_of(self, tokenizer: Tokenizer) -> bool:
        as_stored = self.tokenizer.in_form(Form())
        return all(tokenizer.words(text) == as_stored.words(text) for text in self.sample)

    def blocks_for(
        self, tokenizer: Tokenizer, part: int = 0, parts: int = 1, tokens: int = 1 << 16
    ) -> Iterator[Encoded]:
        """Like `blocks`, but decoded and encoded again if `tokenizer` uses another case or punctuation."""
        if self.is_in_form_of(tokenizer):
            return self.blocks(part, parts, tokens)
        return (_encoded_again(block, tokenizer) for block in self.blocks(part, parts, tokens))


def _encoded_again(block: Encoded, tokenizer: Tokenizer) -> Encoded:
    starts = set(block.starts or ())
    texts = ([START] * (i in starts) + [tokenizer.decode(ids)] for i, ids in enumerate(block.sentences()))
    again = tokenizer.encode_all(chain.from_iterable(texts), documents=True)
    return replace(again, starts=None) if block.starts is None else again


def is_returnn(file: h5py.File) -> bool:
    return "seqLengths" in file


def _check_format(file: h5py.File, path: str) -> None:
    if is_returnn(file):
        raise UserError(f"{path} is RETURNN's HDF; convert it with `hvdlm-dump {path} OUT.h5 --tokenizer ITS_MODEL`")
    if str(file.attrs.get("format")) != FORMAT:
        raise UserError(f"{path} is HDF5, but not an hvdlm corpus; make one from text with `hvdlm-dump TEXT OUT.h5`")
    if (version := int(file.attrs["format_version"])) > VERSION:
        raise UserError(f"{path} has format version {version}, and this hvdlm reads up to {VERSION}; upgrade hvdlm")

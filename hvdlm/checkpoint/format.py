"""One checkpoint: a directory of safetensors and JSON. docs/architecture.md describes it."""

import hashlib
import json
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdlm.common import files
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Kind, Output
from hvdlm.config import overrides
from hvdlm.config.schema import FIELDS, Config, flatten
from hvdlm.config.upgrade import upgrade
from hvdlm.text import loading
from hvdlm.text.form import Form
from hvdlm.text.tokenizer import Tokenizer
from hvdlm.version import VERSION as HVDLM_VERSION

if TYPE_CHECKING:  # the dump takes tokenizers from checkpoints, and runs without torch
    from torch import Tensor

    from hvdlm.checkpoint.tensors import LazyTensors

FORMAT = "hvdlm-checkpoint"
VERSION = 5
MANIFEST, WEIGHTS, TRAINING, TOKENIZER = "checkpoint.json", "model.safetensors", "training.safetensors", "tokenizer.bin"
#: The sub-epoch records have their own file, since the manifest is read several times per save.
RECORDS = "records.json"
#: With adapters, WEIGHTS has only those. The frozen weights are in this file, once, in the run's directory.
BASE = "base.safetensors"
#: What an import or an average writes. A run's checkpoints hold more, so `--force` never replaces one of them.
WEIGHTS_ALONE = Kind.folder("an imported or averaged model", MANIFEST, WEIGHTS, TOKENIZER)


class Damaged(UserError):
    def __init__(self, path: Path, what: str) -> None:
        self.path, self.what = path, what
        self.cause = f"the checkpoint {path} is damaged ({what})"
        super().__init__(f"{self.cause}; use another one, or copy it again")


@dataclass(frozen=True)
class Contents:
    """What is to be written. `run` and `training` are what resuming needs, and an average has neither.

    Sharded tensors come as the path of a file that holds them, which is moved into the checkpoint.
    """

    config: Config
    tokenizer: Tokenizer
    weights: Mapping[str, "Tensor"] | Path
    step: int = 0
    dev_ppl: float | None = None
    run: dict[str, Any] | None = None
    training: Mapping[str, "Tensor"] | Path | None = None
    #: Of an average: its lineage, which a run has in `run`.
    parts: Sequence[Any] = ()
    #: The names in `training` that were joined from shards. Training never changes those, so they need no copy.
    joined: frozenset[str] = frozenset()


@dataclass(frozen=True)
class InMemory:
    """The state that a surviving rank has kept in host memory, with the interface of a checkpoint."""

    config: Config
    step: int
    dev_ppl: float | None
    run: dict[str, Any]
    _tokenizer: Tokenizer
    #: By the name of the file that would hold them.
    _tensors: Mapping[str, Mapping[str, "Tensor"]]

    path = "the survivors' memory"

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def tensors(self, name: str) -> Mapping[str, "Tensor"]:
        return self._tensors[name]

    @property
    def contents(self) -> Contents:
        weights, training = self._tensors[WEIGHTS], self._tensors[TRAINING]
        return Contents(self.config, self._tokenizer, weights, self.step, self.dev_ppl, self.run, training)


def write(path: Path | Output, contents: Contents) -> None:
    """Write a checkpoint atomically: the directory appears complete and synced, or not at all."""
    from hvdlm.checkpoint.tensors import write_tensors

    with path.written() if isinstance(path, Output) else files.atomic(path) as folder:
        folder.mkdir()
        (folder / TOKENIZER).write_bytes(contents.tokenizer.data)
        for name, tensors in [(WEIGHTS, contents.weights), (TRAINING, contents.training)]:
            if tensors is not None:
                write_tensors(folder / name, tensors)
        run = contents.run and dict(contents.run)
        if run:
            (folder / RECORDS).write_text(json.dumps(run.pop("records", [])))
        manifest = {
            "format": FORMAT,
            "format_version": VERSION,
            "hvdlm_version": HVDLM_VERSION,
            "step": contents.step,
            "dev_ppl": contents.dev_ppl,
            "config": flatten(contents.config),
            "tokenizer": loading.header(contents.tokenizer),
            "form": asdict(contents.tokenizer.form),
            "run": run,
            "parts": list(contents.parts),
            "files": {file.name: files.sha256(file) for file in sorted(folder.iterdir())},
        }
        (folder / MANIFEST).write_text(json.dumps({**manifest, "checksum": manifest_checksum(manifest)}, indent=1))


def manifest_checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


class Checkpoint:
    """A stored checkpoint. Each file is checked against its checksum before it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: The files that were verified. They stay open, so a running job may prune them meanwhile.
        self._open: dict[str, Path] = {}
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise Damaged(path, f"{MANIFEST} is missing or unreadable") from error
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise Damaged(path, f"{MANIFEST} is not hvdlm's")
        if isinstance(version := manifest.get("format_version"), int) and version > VERSION:
            raise UserError(f"{path} has format version {version}, and this hvdlm reads up to {VERSION}; upgrade hvdlm")
        if manifest.pop("checksum", None) != manifest_checksum(manifest):
            raise Damaged(path, f"{MANIFEST} fails its checksum")
        if unknown := manifest["config"].keys() - FIELDS.keys() if version == VERSION else None:
            writer = manifest["hvdlm_version"]
            raise UserError(
                f"{path} is from hvdlm {writer}, which has a key {min(unknown)} that this one lacks; upgrade hvdlm"
            )
        self._manifest = manifest = upgrade(manifest)
        #: The version of hvdlm that wrote it.
        self.hvdlm_version: str = manifest["hvdlm_version"]
        self.step: int = manifest["step"]
        self.dev_ppl: float | None = manifest["dev_ppl"]
        #: What `run` holds, perhaps without the records. Empty if there is no run.
        self.run_summary: dict[str, Any] = manifest["run"] or {}
        #: Of an average: its lineage.
        self.parts: list[Any] = manifest.get("parts", [])
        self.settings: dict[str, Any] = manifest["config"]
        self.vocab_size: int = manifest["tokenizer"]["size"]
        base = self.run_summary.get("base")
        self._digests: dict[str, str] = {**manifest["files"], **({BASE: base} if base else {})}
        self.weights_digest = self._digests[WEIGHTS] + (base or "")

    @property
    def config(self) -> Config:
        return overrides.build(self.settings)

    @property
    def is_finished(self) -> bool:
        """Whether this is the final checkpoint of a finished run."""
        return self.run is not None and len(self.run["records"]) >= self.config.sub_epochs

    @property
    def dev_results(self) -> list[dict[str, Any]]:
        """Of these weights on each dev set, if training has evaluated them."""
        if not self.run or self.dev_ppl is None:
            return []
        if not self.step:
            return list(self.run.get("start_dev") or [{"ppl": self.dev_ppl}])
        return list(self.run["records"][-1]["dev"])

    @cached_property
    def run(self) -> dict[str, Any] | None:
        if RECORDS not in self._manifest["files"]:
            return self._manifest["run"]
        self.verify(RECORDS)
        return {**self.run_summary, "records": json.loads(self._open[RECORDS].read_bytes())}

    def verify(self, *names: str) -> None:
        for name in set(names or self._digests) - self._open.keys() - ({RECORDS} - self._digests.keys()):
            label = f"its run's {name}" if name == BASE else name
            try:
                descriptor = os.open(self._place_of(name), os.O_RDONLY)
            except FileNotFoundError as error:
                hint = ", and a copy of the checkpoint needs that file in its own folder" if name == BASE else ""
                raise Damaged(self.path, f"{label} is missing{hint}") from error
            weakref.finalize(self, os.close, descriptor)
            opened = Path(f"/proc/self/fd/{descriptor}")
            if not opened.is_file() or files.sha256(opened) != self._digests.get(name):
                files.refuse_lfs_pointer(self._place_of(name))
                raise Damaged(self.path, f"{label} fails its checksum")
            self._open[name] = opened

    def has_verified(self, file: Path) -> bool:
        """Whether it is one of the files that have passed their checksums."""
        return file.exists() and any(opened.samefile(file) for opened in self._open.values())

    def _place_of(self, name: str) -> Path:
        """The base is in the nearest folder that has one, from the checkpoint's own up to the run's.

        Either the checkpoint's name or the run's `checkpoints` may be a link.
        """
        places = [self.path.absolute(), self.path.resolve()] if name == BASE else []
        folders = [folder for here in places for folder in [here, *here.parents[:3]]]
        return next((folder for folder in folders if (folder / name).exists()), self.path) / name

    def tokenizer(self) -> Tokenizer:
        self.verify(TOKENIZER)
        tokenizer = loading.restore(self._manifest["tokenizer"], self._open[TOKENIZER].read_bytes())
        form = self._manifest["form"]
        if form and form["marks"] == "":  # up to format 4, it omitted an apostrophe that is a letter, as Uzbek's is
            form = {"inner_marks": tokenizer.form.inner_marks, **form}
        return tokenizer if form is None else tokenizer.in_form(Form(**form))

    def tensors(self, name: str) -> "LazyTensors":
        from hvdlm.checkpoint.tensors import LazyTensors, read_tensors

        self.verify(name)
        stored = read_tensors(self._open[name])
        names = {self._current_name(old): old for old in stored}
        outlines = {current: stored.outlines[old] for current, old in names.items()}
        return LazyTensors(outlines, lambda current: stored[names[current]])

    def _current_name(self, stored: str) -> str:
        kind, slash, weight = stored.rpartition("/")
        return kind + slash + self._manifest.get("renamed_weights", {}).get(weight, weight)

"""One checkpoint: a directory of safetensors and JSON that stands alone. docs/architecture.md describes it."""

import hashlib
import json
import os
import weakref
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdlm import files, overrides
from hvdlm.config import FIELDS, Config, flatten
from hvdlm.errors import UserError, no_address_space
from hvdlm.outputs import Kind, Output
from hvdlm.text import loading
from hvdlm.text.form import Form
from hvdlm.text.tokenizer import Tokenizer
from hvdlm.upgrade import upgrade
from hvdlm.version import VERSION as HVDLM_VERSION

if TYPE_CHECKING:  # the dump takes tokenizers from checkpoints, and runs without torch
    from torch import Tensor

FORMAT = "hvdlm-checkpoint"
VERSION = 3
MANIFEST, WEIGHTS, TRAINING, TOKENIZER = "checkpoint.json", "model.safetensors", "training.safetensors", "tokenizer.bin"
#: The sub-epoch records have their own file, since the manifest is read several times per save.
RECORDS = "records.json"
#: What an import or an average writes. A run's checkpoints hold more, so `--force` never replaces one of them.
WEIGHTS_ALONE = Kind.folder("an imported or averaged model", MANIFEST, WEIGHTS, TOKENIZER)


class Damaged(UserError):
    def __init__(self, path: Path, what: str) -> None:
        self.cause = f"the checkpoint {path} is damaged ({what})"
        super().__init__(f"{self.cause}; use another one, or copy it again")


@dataclass(frozen=True)
class Contents:
    """What is to be written. `run` and `training` are what resuming needs, and an average has neither."""

    config: Config
    tokenizer: Tokenizer
    weights: Mapping[str, "Tensor"]
    step: int = 0
    dev_ppl: float | None = None
    run: dict[str, Any] | None = None
    training: Mapping[str, "Tensor"] | None = None

    def on_cpu(self) -> "Contents":
        weights = {name: tensor.cpu() for name, tensor in self.weights.items()}
        training = self.training and {name: tensor.cpu() for name, tensor in self.training.items()}
        return replace(self, weights=weights, training=training)


def write(path: Path | Output, contents: Contents) -> None:
    """Write a checkpoint atomically: the directory appears complete and synced, or not at all."""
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
            "files": {file.name: files.sha256(file) for file in sorted(folder.iterdir())},
        }
        (folder / MANIFEST).write_text(json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1))


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(dict(tensors), path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(None, str(error).rpartition("error: ")[2], str(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def _checksum(manifest: Mapping[str, Any]) -> str:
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
        if manifest.pop("checksum", None) != _checksum(manifest):
            raise Damaged(path, f"{MANIFEST} fails its checksum")
        if unknown := manifest["config"].keys() - FIELDS.keys() if version == VERSION else None:
            writer = manifest["hvdlm_version"]
            raise UserError(
                f"{path} is from hvdlm {writer}, which has a key {min(unknown)} that this one lacks; upgrade hvdlm"
            )
        self._manifest = manifest = upgrade(manifest)
        self.step: int = manifest["step"]
        self.dev_ppl: float | None = manifest["dev_ppl"]
        #: What `run` holds, perhaps without the records. Empty if there is no run.
        self.run_summary: dict[str, Any] = manifest["run"] or {}
        self.settings: dict[str, Any] = manifest["config"]
        self.vocab_size: int = manifest["tokenizer"]["size"]
        self.weights_digest: str = manifest["files"][WEIGHTS]

    @property
    def config(self) -> Config:
        return overrides.build(self.settings)

    @property
    def is_finished(self) -> bool:
        """Whether this is the final checkpoint of a finished run."""
        return self.run is not None and len(self.run["records"]) >= self.config.sub_epochs

    @cached_property
    def run(self) -> dict[str, Any] | None:
        if RECORDS not in self._manifest["files"]:
            return self._manifest["run"]
        self.verify(RECORDS)
        return {**self.run_summary, "records": json.loads(self._open[RECORDS].read_bytes())}

    def verify(self, *names: str) -> None:
        stored = self._manifest["files"].keys()
        for name in set(names or stored) - self._open.keys() - ({RECORDS} - stored):
            try:
                descriptor = os.open(self.path / name, os.O_RDONLY)
            except FileNotFoundError as error:
                raise Damaged(self.path, f"{name} is missing") from error
            weakref.finalize(self, os.close, descriptor)
            opened = Path(f"/proc/self/fd/{descriptor}")
            if not opened.is_file() or files.sha256(opened) != self._manifest["files"].get(name):
                raise Damaged(self.path, f"{name} fails its checksum")
            self._open[name] = opened

    def tokenizer(self) -> Tokenizer:
        self.verify(TOKENIZER)
        tokenizer = loading.restore(self._manifest["tokenizer"], self._open[TOKENIZER].read_bytes())
        form = self._manifest["form"]
        return tokenizer if form is None else tokenizer.in_form(Form(**form))

    def tensors(self, name: str) -> dict[str, "Tensor"]:
        from safetensors.torch import load_file

        self.verify(name)
        try:
            tensors = load_file(self._open[name])
        except (MemoryError, OSError, RuntimeError) as error:  # its checksum was right
            raise no_address_space(self.path / name) from error
        return {self._current_name(stored): tensor for stored, tensor in tensors.items()}

    def _current_name(self, stored: str) -> str:
        kind, slash, weight = stored.rpartition("/")
        return kind + slash + self._manifest.get("renamed_weights", {}).get(weight, weight)

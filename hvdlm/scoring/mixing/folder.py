"""A stored mixture: a folder that holds all of its parts. docs/architecture.md describes it."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.numpy import load, save

from hvdlm.checkpoint.format import MANIFEST, TOKENIZER, WEIGHTS, Checkpoint, manifest_checksum
from hvdlm.checkpoint.store import MIXTURE
from hvdlm.common import files
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Kind
from hvdlm.counts.tree import Header, Level
from hvdlm.scoring.mixing.gates import Gates
from hvdlm.scoring.token_model import TokenModel
from hvdlm.text import loading
from hvdlm.text.form import Form
from hvdlm.text.tokenizer import Tokenizer
from hvdlm.version import VERSION as HVDLM_VERSION

if TYPE_CHECKING:  # making an n-gram model needs no compiled loops
    from hvdlm.counts.kneser_ney import KneserNey
    from hvdlm.scoring.mixing.mixture import Mixture

FORMAT = "hvdlm-mixture"
VERSION = 1
_GATES = "gates.safetensors"
_IN_A_PART = re.compile(
    rf"network-\d+(/({MANIFEST}|{WEIGHTS}|{TOKENIZER}))?|counts-\d+(/\d+\.({'|'.join(Level._fields)}))?"
)
#: In bytes. Opening checks only the size of a larger file of counts, since it must not read them all.
_ALWAYS_CHECKED = 1 << 25


@dataclass(frozen=True)
class Part:
    #: As the user named it.
    name: str
    #: Inside the mixture's folder.
    folder: str
    #: Of counts. A network has none, and its folder is a checkpoint.
    header: Header | None = None


def write(
    folder: Path, tokenizer: Tokenizer, parts: Sequence[Part], gates: Gates | None, finished: bool | None
) -> None:
    """Complete a folder that holds the parts' folders already."""
    (folder / TOKENIZER).write_bytes(tokenizer.data)
    own = [file for part in parts if part.header for file in sorted((folder / part.folder).iterdir())]
    own.append(folder / TOKENIZER)
    if gates:
        (folder / _GATES).write_bytes(save(gates._asdict()))
        own.append(folder / _GATES)
    manifest = {
        "format": FORMAT,
        "format_version": VERSION,
        "hvdlm_version": HVDLM_VERSION,
        "tokenizer": loading.header(tokenizer),
        "form": asdict(tokenizer.form),
        "finished": finished,
        "parts": list(map(asdict, parts)),
        "networks": [Checkpoint(folder / part.folder).weights_digest for part in parts if not part.header],
        "files": {str(file.relative_to(folder)): [file.stat().st_size, files.sha256(file)] for file in own},
    }
    (folder / MIXTURE).write_text(json.dumps({**manifest, "checksum": manifest_checksum(manifest)}, indent=1))


def _holds_only_a_mixture(path: Path) -> bool:
    names = [str(entry.relative_to(path)) for entry in path.rglob("*")]
    return MIXTURE in names and all(
        name in (MIXTURE, TOKENIZER, _GATES) or _IN_A_PART.fullmatch(name) for name in names
    )


MIXED = Kind("a mixture", _holds_only_a_mixture, is_folder=True)


class StoredMixture:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        try:
            manifest = json.loads((self.path / MIXTURE).read_bytes())
        except ValueError as error:
            raise self._damaged(f"{MIXTURE} is unreadable") from error
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise self._damaged(f"{MIXTURE} is not hvdlm's")
        if isinstance(version := manifest.get("format_version"), int) and version > VERSION:
            raise UserError(f"{path} has format version {version}, and this hvdlm reads up to {VERSION}; upgrade hvdlm")
        self._digest = manifest.pop("checksum", None)
        if self._digest != manifest_checksum(manifest):
            raise self._damaged(f"{MIXTURE} fails its checksum")
        self._manifest: dict[str, Any] = manifest
        self.hvdlm_version: str = manifest["hvdlm_version"]
        self.finished: bool | None = manifest["finished"]
        self.parts = [
            Part(part["name"], part["folder"], part["header"] and Header(**part["header"]))
            for part in manifest["parts"]
        ]
        self.has_gates = _GATES in manifest["files"]

    def _damaged(self, what: str) -> UserError:
        return UserError(f"the mixture {self.path} is damaged ({what}); copy it again, or make it again with hvdlm-mix")

    def _verified(self, name: str, in_full: bool = True) -> Path:
        file, (size, digest) = self.path / name, self._manifest["files"][name]
        files.refuse_lfs_pointer(file)
        if not file.is_file() or file.stat().st_size != size:
            raise self._damaged(f"{name} is missing or truncated")
        if (in_full or size <= _ALWAYS_CHECKED) and files.sha256(file) != digest:
            raise self._damaged(f"{name} fails its checksum")
        return file

    def verify(self) -> None:
        for name in self._manifest["files"]:
            self._verified(name)
        for checkpoint in self.checkpoints():
            checkpoint.verify()

    def tokenizer(self) -> Tokenizer:
        tokenizer = loading.restore(self._manifest["tokenizer"], self._verified(TOKENIZER).read_bytes())
        return tokenizer.in_form(Form(**self._manifest["form"]))

    def checkpoints(self) -> list[Checkpoint]:
        checkpoints = [Checkpoint(self.path / part.folder) for part in self.parts if not part.header]
        if [checkpoint.weights_digest for checkpoint in checkpoints] != self._manifest["networks"]:
            raise self._damaged("a network is not the one that its gates were fitted for")
        return checkpoints

    def corpora(self) -> list["KneserNey"]:
        from hvdlm.counts.kneser_ney import KneserNey

        for name in self._manifest["files"].keys() - {TOKENIZER, _GATES}:
            self._verified(name, in_full=False)
        return [KneserNey(self.path / part.folder, part.header) for part in self.parts if part.header]

    def model(self, open_network: Callable[[Checkpoint], TokenModel]) -> "Mixture":
        from hvdlm.scoring.mixing.mixture import Mixture

        gates = Gates(**load(self._verified(_GATES).read_bytes())) if self.has_gates else None
        networks = list(map(open_network, self.checkpoints()))
        mixture = Mixture(self.tokenizer(), networks, self.corpora(), self.has_gates, gates)
        mixture.digest, mixture.finished = self._digest, self.finished
        return mixture

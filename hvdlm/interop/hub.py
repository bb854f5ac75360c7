"""Finding a Hugging Face model's files, in a folder or on the hub. Neither code nor pickles are ever fetched."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hvdlm.checkpoint import foreign, store
from hvdlm.checkpoint.format import MANIFEST
from hvdlm.checkpoint.tensors import LazyTensors, read_tensors
from hvdlm.common import files
from hvdlm.common.errors import UserError, require
from hvdlm.interop import own_tokenizer, peft
from hvdlm.text.huggingface import read_config

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
#: `AutoTokenizer` needs one of these.
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *(*VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *(own_tokenizer.HEADER, own_tokenizer.DATA, peft.CONFIG, peft.TRAINED),
)


class ModelFiles:
    """The files of one model, in a local folder or downloaded from the hub. Weights are downloaded on demand."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self._revision = revision
        self._is_local = self.folder.exists() or not foreign.is_hub_name(name)
        if self._is_local:
            _require_model_folder(self.folder)
        self._fetch(*_SMALL_FILES)
        for small in _SMALL_FILES:
            if small != "tokenizer.model" or not (self.folder / "tokenizer.json").exists():  # else it is not read
                files.refuse_lfs_pointer(self.folder / small)

    @property
    def hub_name(self) -> str | None:
        return None if self._is_local else self.name

    def _fetch(self, *patterns: str) -> None:
        if self._is_local:
            return
        hub, errors = require("huggingface_hub", "hf"), require("huggingface_hub.errors", "hf")
        try:
            self.folder = Path(hub.snapshot_download(self.name, revision=self._revision, allow_patterns=list(patterns)))
        except errors.GatedRepoError as error:
            raise UserError(f"{self.name} is gated; accept its terms on the hub, then run `hf auth login`") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UserError(
                f"there is no folder {self.name}, and the hub has no such model; "
                "check the name, or for a private model run `hf auth login`"
            ) from error
        except Exception as error:  # the error classes depend on the HTTP library, which differs between its releases
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            raise UserError(
                f"cannot fetch {self.name} from the hub ({cause}); check the name, the network and the free space, "
                "or download it elsewhere and give its folder"
            ) from error

    def has(self, name: str) -> bool:
        if name not in _SMALL_FILES:
            self._fetch(name)
        return (self.folder / name).is_file()

    def has_tokenizer(self) -> bool:
        return any(map(self.has, VOCABULARIES))

    def has_weights(self) -> bool:
        return self.has(_INDEX) or self.has(_SINGLE)

    def file(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise UserError(f"{self.name} has no {name}; fetch it again, or save the model with save_pretrained")
        return self.folder / name

    def read_json(self, name: str) -> dict[str, Any]:
        return read_config(self.file(name))

    def weight_files(self) -> list[Path]:
        self._fetch("model*.safetensors", _INDEX)
        if (self.folder / _SINGLE).is_file():
            return [self.folder / _SINGLE]
        if (self.folder / _INDEX).is_file():
            files.refuse_lfs_pointer(self.folder / _INDEX)
            shards = self.read_json(_INDEX).get("weight_map")
            if not isinstance(shards, dict):
                raise UserError(f"the {_INDEX} of {self.name} has no weight_map; fetch it again")
            return [self.file(Path(shard).name) for shard in sorted(set(map(str, shards.values())))]
        raise UserError(
            f"{self.name} has no {_SINGLE}, and pickled weights such as pytorch_model.bin are never loaded, since they "
            "can run code; if you trust them, load them with transformers, and save them again"
        )

    def weights(self) -> LazyTensors:
        return LazyTensors.of(*(self.tensors(path.name) for path in self.weight_files()))

    def tensors(self, name: str) -> LazyTensors:
        path = self.file(name)
        files.refuse_lfs_pointer(path)
        try:
            return read_tensors(path)
        except SafetensorError as error:
            raise UserError(f"{path} is truncated or damaged ({error}); fetch it again") from error


def _require_model_folder(path: Path) -> None:
    if (path / MANIFEST).exists() or store.is_run(path) or store.is_mixture(path):
        raise UserError(
            f"{path} is hvdlm's own model; give it to any command as it is, or convert it with hvdlm-export"
        )
    if not foreign.is_huggingface(path) and (advice := foreign.advice(path)):
        raise UserError(advice)
    if not path.is_dir():
        raise UserError(f"{path} is not a folder; give a model's folder, or a hub name such as OWNER/MODEL")

"""Finding a Hugging Face model's files, in a folder or on the hub. Neither code nor pickles are ever fetched."""

import re
from pathlib import Path
from typing import Any

from hvdlm.errors import UserError, require
from hvdlm.text.huggingface import read_config

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class ModelFiles:
    """The files of one model, in a local folder or downloaded from the hub on demand."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self._is_local = self.folder.is_dir()
        if not self._is_local and (self.folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
            raise UserError(f"{name} is not a folder; give a model's folder, or a hub name such as OWNER/MODEL")

    @property
    def hub_name(self) -> str | None:
        return None if self._is_local else self.name

    def fetch(self, *patterns: str) -> None:
        if self._is_local:
            return
        hub, errors = require("huggingface_hub", "hf"), require("huggingface_hub.errors", "hf")
        try:
            self.folder = Path(hub.snapshot_download(self.name, allow_patterns=list(patterns)))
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

    def file(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise UserError(f"{self.name} has no {name}; save the model and its fast tokenizer with save_pretrained")
        return self.folder / name

    def read_json(self, name: str) -> dict[str, Any]:
        return read_config(self.file(name))

    def weight_files(self) -> list[Path]:
        self.fetch("model*.safetensors", _INDEX)
        if (self.folder / _SINGLE).is_file():
            return [self.folder / _SINGLE]
        if (self.folder / _INDEX).is_file():
            shards = self.read_json(_INDEX).get("weight_map")
            if not isinstance(shards, dict):
                raise UserError(f"the {_INDEX} of {self.name} has no weight_map; fetch it again")
            return [self.file(Path(shard).name) for shard in sorted(set(map(str, shards.values())))]
        raise UserError(
            f"{self.name} has no {_SINGLE}, and pickled weights such as pytorch_model.bin are never loaded, since they "
            "can run code; if you trust them, load them with transformers, and save them again"
        )

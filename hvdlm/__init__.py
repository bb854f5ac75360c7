"""A data-sharded trainer of transformer language models.

The public Python surface is the names in `__all__`, and `hvdlm.scoring.adapters`. All else may change.
"""

import importlib
from typing import Any

from hvdlm.common.errors import RunError, UserError
from hvdlm.version import VERSION as __version__

__all__ = ["Block", "CtcDecoder", "LanguageModel", "RunError", "UserError", "__version__", "fit", "load"]

# Imported on first use, so that the dump and every --help run without torch.
_HOMES = {
    "Block": "hvdlm.model.transformer",
    "CtcDecoder": "hvdlm.speech.decoding.decoder",
    "fit": "hvdlm.job.fit",
    "load": "hvdlm.scoring.lm",
    "LanguageModel": "hvdlm.scoring.lm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvdlm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

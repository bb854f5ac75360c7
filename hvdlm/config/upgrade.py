"""All that hvdlm knows of older checkpoints and run directories. The rest of the code sees only today's format."""

import hashlib
import json
from typing import Any

from hvdlm.config.schema import KeyScope, scope_of

#: How the config.yaml of a run in format 1 or 2 starts.
OLD_CONFIG_HEADER = "# An hvdlm run. These were"
#: The config.yaml of a run in format 4 lacks these keys. Their defaults are what such a run did.
LATER_KEYS = frozenset({"train.sampled_softmax", "train.bigram_start"})


def upgrade(manifest: dict[str, Any]) -> dict[str, Any]:
    """Turn a `checkpoint.json` of any released version into one of today's."""
    if manifest["format_version"] >= 3:
        return manifest
    settings = upgrade_settings({"sync.shard_optimizer": False, **manifest["config"]})
    return {
        **manifest,
        "config": settings,
        # A pretrained model has read written text. For the others, the vocabulary has to show the form.
        "form": {} if settings.get("model.pretrained") else None,
        "run": manifest["run"] and _upgrade_run(manifest["run"], settings),
        "renamed_weights": {"output": "head.weight", "output_bias": "head.bias"},
    }


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "sync.relay"}


def _upgrade_run(run: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Those runs did not store what was asked for, so all that they stored counts as that."""
    asked = {key: value for key, value in settings.items() if scope_of(key) is not KeyScope.ONE_START}
    if settings["sync.reduce_type"] == "grad":  # so that they are chosen if the run turns to averaging
        asked = {key: value for key, value in asked.items() if not key.startswith(("sync.sync_step", "sync.outer_"))}
    fixed = [value for key, value in sorted(settings.items()) if scope_of(key) is KeyScope.FIXED]
    made_up_id = hashlib.sha256(json.dumps([run["corpora"], fixed]).encode()).hexdigest()
    return {"cpu": {}, **run, "id": run.get("id") or made_up_id, "asked": asked, "knows_asked": False, "starts": 0}

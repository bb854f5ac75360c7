"""What Horovod's last release, which is from 2023, needs changed for today's torch, compilers and networks."""

import hashlib

from hvdlm.cluster.horovod_edits.building import for_building
from hvdlm.cluster.horovod_edits.patching import Edit, NewFile
from hvdlm.cluster.horovod_edits.privacy import for_privacy
from hvdlm.cluster.horovod_edits.running import for_outliving_a_rank, for_running


def edits(torch_version: str) -> list[Edit | NewFile]:
    mark = NewFile("horovod/hvdlm_edits.py", f"FINGERPRINT = {fingerprint()!r}\n")
    return [*for_building(torch_version), *_for_behaviour(), mark]


def fingerprint() -> str:
    """Tells whether an installed Horovod behaves as these edits make it."""
    return hashlib.sha256(repr(_for_behaviour()).encode()).hexdigest()[:12]


def _for_behaviour() -> list[Edit | NewFile]:
    return [*for_running(), *for_outliving_a_rank(), *for_privacy()]

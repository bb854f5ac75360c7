"""Runs a test's function on real ranks, each with a communicator."""

import json
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from hvdlm.cluster.connect import connect
from tests.support import Process, rank_env, shell


def on_ranks(size, function, *arguments, engine="torch"):
    """Each rank's result of `function(comm, *arguments)`. Arguments and results are JSON values."""
    with tempfile.TemporaryDirectory() as folder:
        call = function.__module__, function.__name__, json.dumps(arguments), folder
        if engine == "horovod":
            shell("horovodrun", "-np", size, sys.executable, "-m", "tests.ranks", *call).ok()
        else:
            for process in [Process(_one_rank, call, env) for env in rank_env(size)]:
                process.wait().ok()
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(size)]


def _one_rank(module, function, arguments, folder):
    with connect(os.environ, timeout=60) as cluster:
        result = getattr(import_module(module), function)(cluster.comm, *json.loads(arguments))
        Path(folder, str(cluster.comm.rank)).write_text(json.dumps(result))


if __name__ == "__main__":
    _one_rank(*sys.argv[1:])

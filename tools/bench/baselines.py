"""The trainers that ours is measured against, in their classic shape with the same FLOPs a token."""

import json
import re
import sys
from pathlib import Path

import h5py
import numpy as np

from hvdlm.data.corpus import Corpus
from tools.bench.common import returnn_python

LAYERS, BATCH_TOKENS = 4, 2048


def heads_for(width: int) -> int:
    return width // 32 if width < 256 else width // 64


def our_shape(width: int) -> list[str]:
    """The default architecture. At a width of 128 it is small.yaml's."""
    shape = {"layers": LAYERS, "dim": width, "heads": heads_for(width), "ffn_dim": width * 43 // 16}
    return [f"model.{name}={value}" for name, value in shape.items()] + [f"train.batch_tokens={BATCH_TOKENS}"]


def figures_in(output: str) -> dict[str, float]:
    return json.loads(re.findall(r'\{"tokens_per_second.*\}', output)[-1])


def plain_command(corpus: Path, width: int, precision: str, skip: int, steps: int) -> list[object]:
    numbers = [LAYERS, width, heads_for(width), 4 * width, BATCH_TOKENS, skip, steps]
    return [sys.executable, "-m", "tools.bench.plain_loop", corpus, precision, *numbers]


def write_for_returnn(corpus: Corpus, path: Path, tokens: int | None = None) -> str:
    """The whole corpus, or about its first `tokens`."""
    count = len(corpus) if tokens is None else int(np.searchsorted(corpus.offsets, tokens))
    vocab_size = corpus.tokenizer.ids.size
    with h5py.File(path, "w") as file:
        lengths = np.diff(corpus.offsets[: count + 1])
        file["seqLengths"] = lengths[:, None].astype(np.int32)
        file["seqTags"] = np.array([f"{i}" for i in range(count)], "S8")
        file["targets/data/classes"] = corpus.tokens[: lengths.sum()].astype(np.int32)
        file["targets/labels/classes"] = np.array([f"{i}" for i in range(vocab_size)], "S8")
        file.create_group("targets/size").attrs["classes"] = [vocab_size, 1]
    return str(path)


def returnn_command(
    folder: Path,
    train: Corpus,
    width: int,
    precision: str,
    skip: int,
    steps: int | None,
    dev: Corpus | None = None,
    lr: float = 1e-3,
) -> list[object]:
    """For about `steps`, or with None for one epoch. `folder` must be new."""
    folder.mkdir()
    values = {
        "hdf": write_for_returnn(train, folder / "train.hdf", steps and BATCH_TOKENS * steps),
        "dev_hdf": write_for_returnn(dev, folder / "dev.hdf") if dev else None,
        "model": str(folder / "model"),
        "learning_rate": lr,
        "torch_amp": {"dtype": "bfloat16", "grad_scaler": None} if precision == "bf16" else None,
        "vocab": train.tokenizer.ids.size,
        "width": width,
        "heads": heads_for(width),
        "skip": skip,
        "epoch_tokens": len(train.tokens),
    }
    head = "".join(f"{name} = {value!r}\n" for name, value in values.items())
    (folder / "config.py").write_text("#!rnn.py\n" + head + Path(__file__).with_name("returnn.config").read_text())
    return [returnn_python(), "-m", "returnn", folder / "config.py"]

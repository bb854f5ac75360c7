"""The commands of the trainers that ours is measured against."""

import json
import re
import sys
from pathlib import Path

import h5py
import numpy as np
import torch

from hvdlm.config.sizing.shapes import Shape
from hvdlm.data.corpus import Corpus
from hvdlm.training.mixed_precision import cpu_has_bf16
from tools.bench.common import returnn_python


def figures_in(output: str) -> dict[str, float]:
    return json.loads(re.findall(r'\{"tokens_per_second.*\}', output)[-1])


def llama_command(train: Path, dev: Path, shape: Shape) -> list[object]:
    sizes = [f"--{name.replace('_', '-')}={value}" for name, value in vars(shape).items()]
    return [sys.executable, "-m", "tools.bench.llama_peer", train, dev, *sizes]


def write_for_returnn(corpus: Corpus, path: Path, share: float = 1) -> int:
    """A random `share` of the sentences. Returns their tokens."""
    lengths, vocab_size = np.diff(corpus.offsets), corpus.tokenizer.ids.size
    chosen = np.random.default_rng(0).random(len(corpus)) < share
    with h5py.File(path, "w") as file:
        file["seqLengths"] = lengths[chosen, None].astype(np.int32)
        file["seqTags"] = np.array([f"{i}" for i in range(chosen.sum())], "S8")
        file["targets/data/classes"] = corpus.tokens[chosen.repeat(lengths)].astype(np.int32)
        file["targets/labels/classes"] = np.array([f"{i}" for i in range(vocab_size)], "S8")
        file.create_group("targets/size").attrs["classes"] = [vocab_size, 1]
    return int(lengths[chosen].sum())


def returnn_command(folder: Path, train: Corpus, dev: Corpus, shape: Shape, epochs: float, lr: float) -> list[object]:
    """Its classic transformer, with the same FLOPs for a token, for up to one epoch. `folder` must be new."""
    folder.mkdir()
    write_for_returnn(dev, folder / "dev.hdf")
    on_gpu = torch.cuda.is_available()
    values = {
        "epoch_tokens": write_for_returnn(train, folder / "train.hdf", epochs),
        "hdf": str(folder / "train.hdf"),
        "dev_hdf": str(folder / "dev.hdf"),
        "model": str(folder / "model"),
        "learning_rate": lr,
        "device": "cuda" if on_gpu else "cpu",
        "torch_amp": {"dtype": "bfloat16", "grad_scaler": None} if on_gpu or cpu_has_bf16() else None,
        "vocab": train.tokenizer.ids.size,
        "layers": shape.layers,
        "width": shape.dim,
        "heads": shape.heads,
    }
    head = "".join(f"{name} = {value!r}\n" for name, value in values.items())
    (folder / "config.py").write_text("#!rnn.py\n" + head + Path(__file__).with_name("returnn.config").read_text())
    return [returnn_python(), "-m", "returnn", folder / "config.py"]

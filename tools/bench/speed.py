"""Training speed on CPU cores: against a plain loop and RETURNN on one, and two Horovod ranks against two lone jobs.

example: python -m tools.bench.speed train.h5
"""

import json
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
import torch

from hvdlm.checkpoint import store
from hvdlm.checkpoint.models import load_model
from hvdlm.data.corpus import Corpus
from tools.bench.common import (
    HOROVODRUN,
    TRAIN,
    parser,
    pinned,
    ratio,
    report,
    returnn_python,
    run_together,
    scratch,
    spread,
    steady,
)

SKIP = 5
LLAMA = ["model.layers=4", "model.dim=128", "model.ffn_dim=344", "model.tie_embeddings=true", "model.qk_norm=false"]
#: The baselines' own shape.
CLASSIC = ["model.ffn_dim=512", "model.activation=relu", "model.norm=layer", "model.position=sinusoidal"]


def product_rate() -> float:
    """FLOP/s of a float32 product of the model's shape, on one core."""
    torch.set_num_threads(1)
    x, weight, out = torch.randn(2048, 128), torch.randn(128, 512), torch.empty(2048, 512)
    start = time.perf_counter()
    for _ in range(300):
        torch.mm(x, weight, out=out)
    return 300 * 2 * x.numel() * 512 / (time.perf_counter() - start)


def baseline(command: list[object]) -> dict[str, float]:
    found = re.search(r'\{"tokens_per_second.*\}', run_together([*pinned(0), *command])[1][0])
    assert found
    return json.loads(found[0])


def returnn_command(corpus: Corpus, folder: Path, steps: int) -> list[object]:
    count = int(np.searchsorted(corpus.offsets, 2048 * (steps + 3)))
    with h5py.File(folder / "train.hdf", "w") as file:
        lengths = np.diff(corpus.offsets[: count + 1])
        file["seqLengths"] = lengths[:, None].astype(np.int32)
        file["seqTags"] = np.array([f"{i}" for i in range(count)], "S8")
        file["targets/data/classes"] = corpus.tokens[: lengths.sum()].astype(np.int32)
        file["targets/labels/classes"] = np.array([f"{i}" for i in range(corpus.tokenizer.ids.size)], "S8")
        file.create_group("targets/size").attrs["classes"] = [corpus.tokenizer.ids.size, 1]
    values = {"hdf": str(folder / "train.hdf"), "model": str(folder / "model"), "vocab": corpus.tokenizer.ids.size}
    head = "".join(f"{name} = {value!r}\n" for name, value in {**values, "skip": SKIP, "steps": steps}.items())
    (folder / "config.py").write_text("#!rnn.py\n" + head + Path(__file__).with_name("returnn.config").read_text())
    return [returnn_python(), "-m", "returnn", folder / "config.py"]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("corpus", type=Path)
    flags.add_argument("--rounds", type=int, default=5)
    flags.add_argument("--steps", type=int, default=40)
    args = flags.parse_args()
    words = [*LLAMA, f"data.train={args.corpus}", "optim.name=adamw", "optim.lr=0.001", f"log.every_steps={SKIP}"]
    words += [f"train.stop_after_steps={args.steps}", "log.tensorboard=false"]
    plain = [sys.executable, "-m", "tools.bench.plain_loop", args.corpus, 4, 128, 4, 512, 2048, SKIP, args.steps]
    speeds, parameters, waiting = defaultdict(list), {}, []
    for _ in range(args.rounds):
        with scratch() as folder:
            alone, first, second, pair = ([*TRAIN, *words, *CLASSIC, f"run_dir={folder / name}"] for name in "abcd")
            before = product_rate()
            run_together([*pinned(0), *alone])
            model = load_model(store.find(folder / "a"))
            speeds["limit"].append((before + product_rate()) / 2 / model.flops_per_token)
            speeds["hvdlm"].append(steady(folder / "a", SKIP))
            parameters["hvdlm"], padding = model.parameter_count, steady(folder / "a", SKIP, "padding_share")
            for name, command in [
                ("plain", plain),
                ("returnn", returnn_command(Corpus(args.corpus), folder, args.steps)),
            ]:
                result = baseline(command)
                speeds[name].append(result["tokens_per_second"])
                parameters[name] = int(result["parameters"])
            run_together([*pinned(0), *TRAIN, *words, f"run_dir={folder / 'e'}"])
            speeds["llama"].append(steady(folder / "e", SKIP))
            run_together(first, second)
            speeds["two lone jobs"].append(steady(folder / "b", SKIP) + steady(folder / "c", SKIP))
            run_together([*HOROVODRUN, 2, *pair, "train.batch_tokens=4096"])
            speeds["two ranks"].append(steady(folder / "d", SKIP))
            waiting.append(steady(folder / "d", SKIP, "wait_share"))
    report("tokens a second", **{name: spread(values) for name, values in speeds.items()})
    report(
        "one core, against", **{name: ratio(speeds["hvdlm"], speeds[name]) for name in ("plain", "returnn", "limit")}
    )
    report("the Llama shape against the plain loop", **ratio(speeds["llama"], speeds["plain"]))
    report(
        "two ranks against two lone jobs",
        **ratio(speeds["two ranks"], speeds["two lone jobs"]),
        waiting=spread(waiting),
    )
    report("model", parameters=parameters, padding_share=padding)


if __name__ == "__main__":
    main()

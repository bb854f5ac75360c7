"""What each hand-written kernel gains on an eager CPU: in a training step, and in scoring sentences and n-best lists.

Each figure is the CPU time with one kernel in its plain form, divided by the CPU time with all kernels. The forms take
turns within one run, in a shuffled order. The row `nothing` replaces none, and so shows the noise.

example: OMP_NUM_THREADS=1 python -m tools.bench.kernels train.h5 dev-other.nbest.tsv.gz
"""

import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

import hvdlm
from hvdlm.config.schema import ModelConfig
from hvdlm.config.sizing.shapes import Shape, shapes
from hvdlm.model.kernels import elementwise
from hvdlm.model.kernels.attention import Group, Grouped, group_slack
from hvdlm.model.kernels.linear import linear
from hvdlm.model.kernels.loss import IGNORE
from hvdlm.speech.nbest import read_nbest
from tools.bench.common import cpu_name, parser, ratio, report, scratch

_WARM_UP_STEPS = 3
_SCORING_SLACK = 4 * group_slack(torch.device("cpu"))
_attend_in_groups = Grouped.__call__


def whole_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, _: None, targets: Tensor, scale: Tensor, *rest: Any
) -> Tensor:
    loss = F.cross_entropy(linear(hidden, weight, bias), targets, ignore_index=IGNORE, reduction="sum")
    return loss.detach() + scale * (loss - loss.detach())  # only its gradient is scaled


def whole_log_probs(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, targets: Tensor) -> Tensor:
    return linear(hidden, weight, bias).log_softmax(-1)[rows, targets]


def one_call_per_sequence(grouped: Grouped, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
    singles = [Group(1, group.width) for group in grouped.groups for _ in range(group.height)]
    return _attend_in_groups(replace(grouped, groups=singles), q, k, v, layer)


#: For each kernel, what takes the place of which names in `hvdlm.model`.
PLAIN_FORMS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "RMSNorm": {"layers.rms_norm": elementwise.plain_rms_norm},
    "RoPE": {"transformer.rotate": elementwise.plain_rotate},
    "oneDNN's products": {"kernels.linear._for_onednn": lambda x: False},
    "the chunked loss": {
        "kernels.loss._ChunkedLoss.apply": whole_loss,
        "kernels.loss.log_probabilities": whole_log_probs,
    },
    "grouped attention": {"kernels.attention.Grouped.__call__": one_call_per_sequence},
    "the derivative of its padding": {"kernels.attention._Spread.apply": lambda x, rows, _: x.index_select(0, rows)},
    "the prefix tree": {
        "kernels.attention.PrefixTree.plan": lambda lengths, rows: Grouped.plan(lengths, _SCORING_SLACK, rows)
    },
}


def turns(what: str, shape: Shape, rounds: int) -> Iterator[None]:
    """Yields once for each turn, with its plain form in place, and times what the caller does meanwhile."""
    seconds = defaultdict(list)
    forms = {"all kernels": {}, **PLAIN_FORMS}
    for _ in range(rounds):
        for name in random.sample(list(forms), len(forms)):
            with ExitStack() as stack:
                for target, plain in forms[name].items():
                    stack.enter_context(patch(f"hvdlm.model.{target}", plain))
                start = time.process_time()
                yield
                seconds[name].append(time.process_time() - start)
    for name in PLAIN_FORMS:
        report(what, model=str(shape), without=name, **ratio(seconds[name], seconds["all kernels"]))


def time_training(shape: Shape, corpus: Path, batch_tokens: int, rounds: int, run_dir: Path) -> None:
    steps = _WARM_UP_STEPS + rounds * (len(PLAIN_FORMS) + 1)
    settings = {"data.train": corpus, "data.epoch_split": 1, "run_dir": run_dir, **shape.settings}
    settings |= {"train.batch_tokens": batch_tokens, "train.epochs": 10, "train.stop_after_steps": steps + 1}
    settings |= {"train.compile": False, "train.precision": "fp32", "log.every_steps": 1, "log.tensorboard": False}
    settings["train.sampled_softmax"] = 0  # it has no plain form
    timed_steps = turns("a training step", shape, rounds)

    def after_step(record: dict[str, Any]) -> None:
        if record["event"] == "step" and record["step"] >= _WARM_UP_STEPS:
            next(timed_steps, None)

    hvdlm.fit(None, settings, callbacks=[after_step])


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("corpus", type=Path)
    flags.add_argument("nbest")
    flags.add_argument("--widths", type=int, nargs="+", default=[128, 256], help="those of default shapes")
    flags.add_argument("--batch-tokens", type=int, default=2048)
    flags.add_argument("--rounds", type=int, default=21)
    args = flags.parse_args()
    lists = list(read_nbest(args.nbest, "utf-8").values())
    texts = {
        "scoring sentences": [hypotheses[0].text for hypotheses in lists[:75]],
        "scoring n-best lists": [found.text for hypotheses in lists[:12] for found in hypotheses],
    }
    report("machine", cpu=cpu_name())
    for shape in shapes(ModelConfig(), {}):
        if shape.dim not in args.widths:
            continue
        with scratch() as folder:
            time_training(shape, args.corpus, args.batch_tokens, args.rounds, folder / "run")
            lm = hvdlm.load(folder / "run")
        for what, sentences in texts.items():
            lm.score(sentences)
            for _ in turns(what, shape, args.rounds):
                lm.score(sentences)


if __name__ == "__main__":
    main()

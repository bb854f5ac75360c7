"""`lm.score` on an n-best list and `lm.step` in a beam search, against the exported model under transformers.

example: python -m tools.bench.scoring runs/small dev-other.nbest.tsv.gz
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import hvdlm
from hvdlm.checkpoint import store
from hvdlm.common.outputs import Output
from hvdlm.interop.exporting import export_hf
from hvdlm.scoring.lm import LanguageModel
from hvdlm.speech.nbest import read_nbest
from tools.bench.common import parser, ratio, report, scratch
from tools.bench.hf_peer import load, padded_scores

BEAM = 10
#: For each step, the state that each new state extends, and its token.
Search = list[tuple[NDArray[np.int64], NDArray[np.int64]]]


def timed(action: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


def made_up_search(lm: LanguageModel, states: int, steps: int) -> Search:
    """Beams of ten, in which the better hypotheses have more successors."""
    random = np.random.default_rng(0)
    firsts = np.arange(states) // BEAM * BEAM
    search = [(np.arange(states), np.full(states, lm.bos_id))]
    for _ in range(steps - 1):
        parents = firsts + (random.geometric(0.3, states) - 1) % BEAM
        search.append((parents, random.integers(lm.vocab_size, size=states)))
    return search


def our_steps(lm: LanguageModel, search: Search) -> Tensor:
    states = [lm.start()] * len(search[0][0])
    for parents, tokens in search:
        log_probs, states = lm.step([states[parent] for parent in parents.tolist()], tokens.tolist())
        best = log_probs.amax(1).cpu()  # a decoder waits for each step
    return best


@torch.inference_mode()
def their_steps(model: Any, search: Search) -> Tensor:
    cache = None
    for parents, tokens in search:
        if cache:
            cache.reorder_cache(torch.from_numpy(parents).to(model.device))
        output = model(torch.from_numpy(tokens[:, None]).to(model.device), past_key_values=cache, use_cache=True)
        cache, best = output.past_key_values, output.logits[:, 0].log_softmax(-1).amax(1).cpu()
    return best


def compare(name: str, ours: Callable[[int], Any], theirs: Callable[[int], Any], rounds: int) -> None:
    our_seconds, their_seconds, difference = [], [], 0.0
    for number in range(rounds):
        first, second = timed(ours, number), timed(theirs, number)
        our_seconds.append(first[0])
        their_seconds.append(second[0])
        difference = max(difference, np.abs(np.asarray(first[1]) - np.asarray(second[1])).max().item())
    against = ratio(their_seconds, our_seconds)
    report(name, seconds=sum(our_seconds) / rounds, against_transformers=against, largest_difference=difference)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("model")
    flags.add_argument("nbest")
    flags.add_argument("--rounds", type=int, default=3, help="the list is cut into so many parts")
    flags.add_argument("--every", type=int, default=1, help="8 takes an eighth of the utterances")
    flags.add_argument("--states", type=int, nargs="*", default=[10, 1000])
    flags.add_argument("--steps", type=int, default=30)
    args = flags.parse_args()
    lm, lists = hvdlm.load(args.model), list(read_nbest(args.nbest, "utf-8").values())[:: args.every]
    with scratch() as folder:
        export_hf(store.find(args.model), Output(folder / "hf"))
        model, tokenizer = load(folder / "hf")

    def texts(part: int) -> list[str]:
        return [found.text for hypotheses in lists[part :: args.rounds] for found in hypotheses]

    def compare_steps(states: int) -> None:
        search = made_up_search(lm, states, args.steps)
        name = f"{args.steps} steps of {states} states"
        compare(name, lambda _: our_steps(lm, search), lambda _: their_steps(model, search), args.rounds)

    compare(
        "n-best lists", lambda n: lm.score(texts(n)), lambda n: padded_scores(model, tokenizer, texts(n)), args.rounds
    )
    for states in args.states:
        compare_steps(states)


if __name__ == "__main__":
    main()

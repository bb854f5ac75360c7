"""The interface of every kind of language model: score whole sentences, and step through states.

A `TokenModel` sees ids only. `Scorer` adds the text for perplexity and rescoring, and `LanguageModel` is the face that
users and decoders get. None of them knows which kind it has, so a new kind only has to implement this class.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from hvdlm.scoring.context import Ids
from hvdlm.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # an n-gram model scores sentences without torch
    import torch

#: Natural logs of probabilities, one for each token.
Scores = NDArray[np.float32]
#: What a model has read. It never changes, so a beam may fork it freely.
State = TypeVar("State")


class TokenModel(ABC, Generic[State]):
    tokenizer: Tokenizer
    #: Tells models apart.
    digest: str = ""
    #: Whether the run that trained it has finished. None if there was no run.
    finished: bool | None = None

    #: The most tokens of running text that it has learnt to read. With 0, it never gets a context.
    known_context: int = 0
    #: Whether its own run had `data.context`.
    expects_context: bool = False
    #: Whether it has learnt sentences to follow each other as a corpus stores them, with no space added.
    joins_as_stored: bool = False

    #: Whether it can score the ids of a corpus, or needs the text.
    reads_ids: bool = True
    #: Whether it gives unknown words no probability at all, so that a perplexity must leave them out.
    closed_vocabulary: bool = False
    #: The tokenizer's ids that the model lacks. They are unknowns too.
    absent: tuple[int, ...] = ()

    @property
    def device(self) -> "torch.device | str":
        """Where `next_log_probs` puts its result."""
        return "cpu"

    # Whole sentences

    @abstractmethod
    def log_probs(self, tokens: NDArray[np.int32], lengths: NDArray[np.int64]) -> Scores:
        """Score sentences that lie end to end, each with its end symbol and without a start symbol."""

    def log_probs_after(self, contexts: Sequence[Ids], sentences: Sequence[Ids], goes_on: bool = False) -> Scores:
        """Score each sentence after its context. A model with a `known_context` must implement it.

        `goes_on` says that the next call's contexts are likely to end with these sentences.
        """
        assert not any(contexts), "this model reads no context"
        return self.log_probs(*concatenated(sentences))

    # States

    @abstractmethod
    def start(self, context: Ids = ()) -> State:
        """The state before a sentence, whose first token must be the start symbol."""

    @abstractmethod
    def extended(self, state: State, token: int) -> State:
        """The state after one more token. The work may wait for `next_log_probs`."""

    @abstractmethod
    def next_log_probs(self, states: Sequence[State]) -> "torch.Tensor":
        """[states, vocabulary] for the next token.

        Each state that `extended` made must come here, and no later than those that extend it. A decoder can so have a
        whole tree of prefixes computed in one pass.
        """

    def next_probs(self, states: Sequence[State]) -> "torch.Tensor":
        """The same without the logarithm, for whatever adds them up."""
        return self.next_log_probs(states).exp_()

    def unigram_log_probs(self) -> Scores | None:
        """A model whose `next_log_probs` are too slow for a search gives these in their place, and has `asking`."""
        return None

    def asking(self, state: State) -> Callable[[int], float]:
        """A function from a single next token to its log probability."""
        raise NotImplementedError

    def window_start(self, position: int) -> int:
        """The first position that the model still reads when it reaches `position`. The start symbol has 0."""
        return 0

    def step(self, states: Sequence[State], tokens: Sequence[int]) -> tuple["torch.Tensor", list[State]]:
        """Read one token in each state. Returns [states, vocabulary] for the next token, and the new states."""
        after = [self.extended(state, token) for state, token in zip(states, tokens, strict=True)]
        return self.next_log_probs(after), after

    def read(self, tokens: Sequence[int]) -> State:
        """The state after the first tokens of a sentence, from its start symbol on."""
        state = self.start()
        for token in tokens:
            _, (state,) = self.step([state], [token])
        return state


def concatenated(sequences: Sequence[Ids]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Their tokens and their lengths."""
    return np.fromiter(chain.from_iterable(sequences), np.int32), np.array([len(ids) for ids in sequences], np.int64)

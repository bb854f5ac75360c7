"""A mixture as a `TokenModel`: a weighted sum of the distributions of networks and counts."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdlm.common.lengths import positions_of, starts_of
from hvdlm.counts.distributions import Distributions, Places
from hvdlm.counts.kneser_ney import CorpusCounts, KneserNey
from hvdlm.counts.recency import WINDOW, DocumentCounts
from hvdlm.counts.tree import Array
from hvdlm.scoring.context import Ids, latest_part
from hvdlm.scoring.mixing.gates import Gates, weights_of
from hvdlm.scoring.token_model import Scores, TokenModel, concatenated
from hvdlm.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # counts alone score sentences without torch
    import torch

#: The end symbols before a text, as `Places` wants them.
_PADDING = 2
_TOKEN_BYTES = 4
#: A CPU mixes so many probabilities at a time, which then stay in its cache.
_CACHED_PROBABILITIES = 1 << 20


class MixtureState(NamedTuple):
    networks: tuple[Any, ...]
    #: The latest tokens of the document, packed, after the padding or two older tokens.
    text: bytes
    #: Whether it has read its start symbol, which is not a part of the text.
    has_begun: bool = False


class Evidence(NamedTuple):
    """What the parts say about some tokens."""

    counts: list[Distributions]
    #: [distributions, tokens], as natural logs.
    log_probs: Array


class Mixture(TokenModel[MixtureState]):
    def __init__(
        self,
        tokenizer: Tokenizer,
        networks: Sequence[TokenModel],
        corpora: Sequence[KneserNey],
        reads_document: bool,
        gates: Gates | None = None,
    ) -> None:
        """One corpus alone, without gates or the document, is a Kneser-Ney model."""
        self.tokenizer = tokenizer
        self.networks, self.corpora = networks, corpora
        self.expects_context = self._reads_document = reads_document
        self.known_context = WINDOW if reads_document else 0
        self.joins_as_stored = all(network.joins_as_stored for network in networks if network.known_context)
        self._gates = gates
        self._padding = (tokenizer.ids.eos,) * _PADDING

    @property
    def device(self) -> "torch.device | str":
        return self.networks[0].device if self.networks else "cpu"

    def _counts_at(self, places: Places) -> list[Distributions]:
        counts: list[Distributions] = [CorpusCounts(each, places.histories(each.order - 1)) for each in self.corpora]
        if self._reads_document:
            counts.append(DocumentCounts(places, self.tokenizer.ids.eos, self.tokenizer.ids.size))
        return counts

    def _context_of(self, network: TokenModel, context: Ids) -> Ids:
        return latest_part(context, network.known_context, self.tokenizer.ids.eos)

    # Whole sentences

    def log_probs(self, tokens: NDArray[np.int32], lengths: NDArray[np.int64]) -> Scores:
        return self._mixed(self.evidence(tokens, lengths))

    def log_probs_after(self, contexts: Sequence[Ids], sentences: Sequence[Ids], goes_on: bool = False) -> Scores:
        return self._mixed(self.evidence_after(contexts, sentences, goes_on))

    def evidence(self, tokens: NDArray[np.int32], lengths: NDArray[np.int64]) -> Evidence:
        text = np.concatenate([np.array(self._padding, np.int32), tokens])
        places = Places(text, _PADDING + starts_of(lengths).repeat(lengths), np.arange(_PADDING, len(text)))
        return self._evidence(places, [network.log_probs(tokens, lengths) for network in self.networks])

    def evidence_after(
        self, contexts: Sequence[Ids], sentences: Sequence[Ids], goes_on: bool = False, alone: Evidence | None = None
    ) -> Evidence:
        """The evidence on the same tokens `alone` spares the networks that read no context a second pass."""
        tokens, lengths = concatenated(sentences)
        scores = []
        for number, network in enumerate(self.networks):
            if network.known_context:
                own = [self._context_of(network, context) for context in contexts]
                scores.append(network.log_probs_after(own, sentences, goes_on))
            else:
                scores.append(alone.log_probs[number] if alone else network.log_probs(tokens, lengths))
        texts = [_packed(self._padding + context + ids) for context, ids in zip(contexts, sentences, strict=True)]
        whole = _places_after(texts)
        ends = (whole.ends - lengths).repeat(lengths) + positions_of(lengths)
        return self._evidence(Places(whole.tokens, whole.starts.repeat(lengths), ends), scores)

    def _evidence(self, places: Places, network_scores: list[Scores]) -> Evidence:
        counts, targets = self._counts_at(places), places.tokens[places.ends]
        with np.errstate(divide="ignore"):
            return Evidence(
                counts, np.vstack([*network_scores, *(np.log(each.probabilities(targets)) for each in counts)])
            )

    def _mixed(self, evidence: Evidence) -> Scores:
        weights = weights_of(self._gates, len(self.networks), evidence.counts)
        return np.log((weights * np.exp(evidence.log_probs)).sum(0)).astype(np.float32)

    # States

    def start(self, context: Ids = ()) -> MixtureState:
        networks = tuple(network.start(self._context_of(network, context)) for network in self.networks)
        return MixtureState(networks, _packed(self._padding + context))

    def extended(self, state: MixtureState, token: int) -> MixtureState:
        pairs = zip(self.networks, state.networks, strict=True)
        networks = tuple([network.extended(own, token) for network, own in pairs])
        if not state.has_begun and token == self.tokenizer.ids.bos:
            return MixtureState(networks, state.text, True)
        return MixtureState(networks, (state.text + _packed((token,)))[-_TOKEN_BYTES * (_PADDING + WINDOW) :], True)

    def next_log_probs(self, states: Sequence[MixtureState]) -> "torch.Tensor":
        return self._distributions(states, as_logs=True)

    def next_probs(self, states: Sequence[MixtureState]) -> "torch.Tensor":
        return self._distributions(states, as_logs=False)

    def _distributions(self, states: Sequence[MixtureState], as_logs: bool) -> "torch.Tensor":
        import torch

        own_states = zip(*(state.networks for state in states), strict=True)
        predicted = [network.next_probs(own) for network, own in zip(self.networks, own_states, strict=True)]
        result = predicted[0] if predicted else torch.zeros(len(states), self.tokenizer.ids.size)
        size = len(states) if result.is_cuda else max(16, _CACHED_PROBABILITIES // result.shape[1])
        for first in range(0, len(states), size):
            rows = slice(first, first + size)
            self._mix_into(result[rows], [each[rows] for each in predicted], [state.text for state in states[rows]])
            if as_logs:
                result[rows].clamp_(min=torch.finfo(result.dtype).tiny).log_()
        return result

    def _mix_into(self, result: "torch.Tensor", predicted: list["torch.Tensor"], texts: list[bytes]) -> None:
        """`result` is the first network's prediction, or zeros. The counts stay on the host, where they are mapped."""
        import torch

        counts = self._counts_at(_places_after(texts))
        weights = weights_of(self._gates, len(predicted), counts)
        shares = torch.from_numpy(weights[: len(predicted), :, None].astype(np.float32)).to(result.device)
        for number, probs in enumerate(predicted):
            probs *= shares[number]
            if number:
                result += probs
        on_host = torch.zeros(result.shape) if result.is_cuda else result
        weights = weights[len(predicted) :]
        for each in counts:
            each.add_to(on_host.numpy(), weights[: each.depths])
            weights = weights[each.depths :]
        if result.is_cuda:
            result += on_host.to(result.device)


def _packed(ids: Ids) -> bytes:
    return array("i", ids).tobytes()


def _places_after(texts: Sequence[bytes]) -> Places:
    """One at the end of each padded text."""
    lengths = np.array([len(text) // _TOKEN_BYTES for text in texts], np.int64)
    ends = lengths.cumsum()
    return Places(np.frombuffer(bytearray().join(texts), np.int32), ends - lengths + _PADDING, ends)

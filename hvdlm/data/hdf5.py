"""Reading sentences that are already token ids, from either kind of HDF5 file."""

from collections.abc import Iterator

from hvdlm.data.corpus import Corpus, is_returnn, open_hdf5
from hvdlm.data.returnn import read_returnn
from hvdlm.text.tokenizer import Encoded, Tokenizer


def open_corpus(path: str, tokenizer: Tokenizer, owner: str) -> Corpus | None:
    """A verified corpus of this tokenizer, which `owner` names in errors. None if the file is RETURNN's."""
    with open_hdf5(path) as (file, _):
        if is_returnn(file):
            return None
    corpus = Corpus(path)
    tokenizer.require_same(owner, corpus.tokenizer, path)
    corpus.verify()
    return corpus


def read_hdf5(path: str, tokenizer: Tokenizer, owner: str) -> Iterator[Encoded]:
    corpus = open_corpus(path, tokenizer, owner)
    return corpus.blocks_for(tokenizer) if corpus else read_returnn(path, tokenizer, owner)

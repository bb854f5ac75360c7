"""Reading sentences that are already token ids, from either kind of HDF5 file."""

from collections.abc import Iterator
from itertools import islice

from hvdlm.data.corpus import Corpus, is_returnn, open_hdf5
from hvdlm.data.returnn import read_returnn
from hvdlm.text.tokenizer import Encoded, Tokenizer


def read_hdf5(path: str, tokenizer: Tokenizer, owner: str, part: int = 0, parts: int = 1) -> Iterator[Encoded]:
    """Read one of `parts` shares of an hvdlm or RETURNN corpus. `owner` names the tokenizer in errors."""
    with open_hdf5(path) as (file, _):
        foreign = is_returnn(file)
    if foreign:
        yield from islice(read_returnn(path, tokenizer, owner), part, None, parts)
        return
    corpus = Corpus(path)
    tokenizer.require_same(owner, corpus.tokenizer, path)
    corpus.verify()
    yield from corpus.blocks_for(tokenizer, part, parts)

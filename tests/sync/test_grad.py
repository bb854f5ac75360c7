import math

import pytest

from hvdlm.sync.news import News, Request, Totals
from tests.ranks import on_ranks
from tests.sync.toy import Toy

VARIANTS = [{}]


def summing(comm, settings):
    toy = Toy(comm, settings, sizes=(1 << 20, 70, 1 << 20, 3))
    tokens, slope = [(1, 8.0), (3, 4.0), (0, 99.0)][comm.rank]
    toy.wishes = {Request.SIGNAL} if comm.rank == 2 else set()
    assert toy.step(tokens, 4, slope) == News()  # it comes a step late
    assert toy.weight == -5  # by tokens; the mean of the ranks' means would be 6
    toy.wishes = set()

    news = toy.step(tokens, 4, math.nan if comm.rank == 1 else slope)
    assert news == News(Totals(nll=8, tokens=4, sentences=2), {Request.SIGNAL}, failing=0)
    assert toy.step(tokens, 4, math.inf) == News(Totals(skipped_steps=1), failing=1)
    assert toy.sync.settle() == News(Totals(skipped_steps=1), failing=2)
    assert toy.sync.settle() == News() and toy.weight == -5
    toy.step(tokens, 4, slope)
    assert toy.sync.settle().failing == 0 and toy.weight == -10


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_gradients_weigh_by_tokens_and_all_ranks_hear_the_same(settings):
    on_ranks(3, summing, settings)


def early(comm):
    toy = Toy(comm, {}, sizes=(1 << 20, 1 << 20, 1 << 20))
    first, *others = toy.model.parameters()
    before, sent = comm.collectives, []
    first.register_hook(lambda grad: sent.append(comm.collectives - before))
    (first.sum() + sum(weight.sum() for weight in others)).backward()  # not the last pass
    toy.sync.before_last_pass()
    ((first * 2).sum() * others[0].sum() * others[1].sum()).backward()
    return sent


def test_buckets_leave_during_the_last_backward_pass_only():
    assert on_ranks(2, early) == [[0, 2]] * 2

import pytest

from tests.fake_cuda.driver import build_guard
from tests.fake_cuda.jobs import with_card
from tests.support import Process


@pytest.fixture(scope="session")
def guard(pytestconfig):
    return build_guard(pytestconfig.cache.mkdir("fake-cuda"))


@pytest.fixture
def on(guard):
    """Runs `body(card, *arguments)` in a process of its own."""

    def run(model, body, *arguments):
        return Process(with_card, (model, guard, body, arguments)).wait(600).ok()

    return run

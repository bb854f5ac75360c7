"""One rank on a fake H100, for a launcher to start: GUARD WORD ..."""

import sys

from hvdlm.cli.train import main
from tests.fake_cuda.card import H100
from tests.fake_cuda.driver import fake_cuda

with fake_cuda(H100, sys.argv[1]):
    sys.exit(main(sys.argv[2:]))

import sys

import pytest

from tests.support import ROOT, shell


@pytest.mark.slow
def test_a_short_soak():
    result = shell(
        sys.executable, "-m", "tools.soak", "--faults", 2, "--modes", 2, "--epochs", 1, cwd=ROOT, timeout=600
    ).json
    assert result["faults"] == 2 and result["largest_grad_difference"] < 0.001

import sys
from pathlib import Path

import pytest

from tests.support import ROOT, shell
from tools.check_gpu import Check, Row, checks, markdown, run_checks


def test_it_goes_on_past_failures_and_ends_in_time():
    scripts = [
        ("echo 'E   wrong gradient'; echo '1 failed'; exit 1", 9),
        ("sleep 99", 0.1),
        ("echo '2 passed in 1s'", 9),
        ("echo 'SKIPPED [1] a.py:3: no NCCL'; echo '1 skipped'", 9),
        ("""echo '{"measure": "x", "mfu": 0.4}'""", 9),
        ("sleep 99", 99),
        ("true", 9),
    ]
    rows = run_checks([Check("x", ["sh", "-c", script], limit) for script, limit in scripts], 2, Path("logs"))
    assert [row.result for row in rows] == ["FAILED", "TIMED OUT", "ok", "skipped", "ok", "TIMED OUT", "NOT RUN"]
    assert [rows[index].detail.partition(";")[0] for index in (0, 3, 4)] == ["wrong gradient", "no NCCL", "MFU 40.0%"]


def test_the_table_is_markdown_and_a_message_stays_in_its_cell():
    lines = markdown([Row("Scoring", "FAILED", "a | <b>")]).splitlines()
    assert lines == ["| Check | Result | Detail |", "| --- | --- | --- |", r"| Scoring | FAILED | a \| \<b> |"]


def test_without_a_gpu_the_table_says_so():
    result = shell(sys.executable, "-m", "tools.check_gpu", cwd=ROOT)
    assert result.status == 1 and "none is visible" in result.out and "torch 2." in result.out


@pytest.mark.slow
def test_each_cuda_test_belongs_to_one_check():
    listed = shell(sys.executable, "-m", "pytest", "-q", "--gpu", "--collect-only", cwd=ROOT).out
    names = [line.partition("::")[2] for line in listed.splitlines() if "::" in line]
    selections = [check.command[-1].split(" and ") for check in checks(False) if "pytest" in check.command]
    matches = [[all(word in name for word in words) for words in selections] for name in names]
    assert all(sum(row) == 1 for row in matches) and all(map(any, zip(*matches, strict=True))) and names

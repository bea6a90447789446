"""The profile of a program with the changed import."""

import re
import subprocess
import sys

import pytest

import parallel_device as pdev
import parallel_device.numpy as np


def line_of(report, offset):
    source = f"test_lines.py:{sys._getframe(1).f_code.co_firstlineno + offset}"
    [line] = (line for line in report.lines if line.source == source)
    return line


def test_each_line_has_its_way_and_its_reason():
    x, halves = np.ones((800, 800)), np.ones((800, 800), "f2")
    with pdev.profile() as report:
        y = x * 2 + 1
        y.sum()
        np.unique(x)
        x @ x
        halves * halves
        for _ in range(200):
            np.linalg.svd(x[:40, :40])
    assert line_of(report, 3).ways.keys() & {"fused", "compiled"}
    assert "parallel" in line_of(report, 4).ways
    for offset, words in {5: "unique is NumPy's", 6: "BLAS", 7: "float16", 9: "fewer than"}.items():
        assert words in line_of(report, offset).advice
    assert 0 < report.outside_seconds < report.seconds
    assert sum(line.seconds for line in report.lines) <= report.seconds * 1.001
    assert "<table>" in report._repr_html_()


def test_a_gather_is_named(devices):
    with pdev.default_device(devices("threads", 2), min_shard_bytes=0), pdev.profile() as report:
        np.polyder(np.ones(9) * 2)
    assert {"gathered", "on ranks"} <= line_of(report, 2).ways.keys()


def test_only_one_runs_at_a_time():
    with pdev.profile(), pytest.raises(pdev.errors.FailedPreconditionError), pdev.profile():
        pass


@pytest.mark.slow
def test_the_command_prints_one_even_if_the_script_exits(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import numpy\nnumpy.unique(numpy.random.rand(10**6))\nraise SystemExit(3)\n")
    program = "import sys; from parallel_device._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "run", "--profile", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (3, "") and re.search(
        r"job.py:2 +NumPy's own", done.stderr
    )

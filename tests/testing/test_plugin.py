import re
import subprocess
import sys
import textwrap

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

HEADER = """
import os, pathlib, unittest
import numpy as np
import pytest
import parallel_device as pdev
from parallel_device import collectives
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "")

    def run(source, *options):
        pytester.makepyfile(test_it=HEADER + textwrap.dedent(source))
        return pytester.runpytest_subprocess("--strict-markers", "-rA", *options, timeout=100)

    return run


OUTCOMES = """
@pytest.fixture
def table():
    return np.arange(3)

@pytest.mark.spmd(ranks=[2, 3], schedules=3)
@pytest.mark.parametrize("scale", [1, 10])
def test_passes(scale, table, tmp_path):
    assert collectives.all_reduce(scale * table)[1] == scale * pdev.size() and tmp_path.is_dir()

@pytest.mark.spmd(mesh={"a": 1, "b": 3})
class TestInAClass:
    def test_mesh(self):
        assert pdev.size("b") == 3

@pytest.mark.spmd(ranks=3)
def test_two_fail():
    print("I am", pdev.rank())
    total = int(collectives.all_reduce(10))
    if pdev.rank() == 2:
        sum(range(10**7))
    if pdev.rank() == 0:
        collectives.barrier()
    assert total + pdev.rank() == 30

@pytest.mark.spmd
def test_stuck():
    collectives.recv(1 - pdev.rank())

@pytest.mark.spmd
def test_one_skips():
    if pdev.rank():
        pytest.skip("not today")
    collectives.barrier()

@pytest.mark.spmd
def test_a_failure_outweighs_a_skip():
    (pytest.fail if pdev.rank() else pytest.skip)("weighed")

@pytest.mark.spmd
@pytest.mark.xfail(raises=KeyError, strict=True)
def test_expected():
    {}[pdev.rank()]

@pytest.mark.spmd
def test_says_so_itself():
    pytest.xfail("known")

@pytest.mark.spmd
def test_writes(table):
    import ctypes
    ctypes.memset(table.ctypes.data, 255, 1)

kept = []

@pytest.mark.parametrize("turn", range(3))
def test_the_fixture(parallel_device, turn):
    parallel_device.register_function("pid", os.getpid)
    kept.append((parallel_device, parallel_device.unpack(parallel_device.execute("pid", []))))
    assert kept[0][1] == kept[-1][1]
    for old, _ in kept[:-1]:
        with pytest.raises(pdev.errors.FailedPreconditionError, match="closed"):
            old.run(int)

def test_sweep(parallel_device):
    for fault in pdev.testing.sweep(parallel_device, ["cancel"]):
        with fault:
            parallel_device.run(collectives.barrier)
        assert fault.rank != 1

def test_driver(parallel_device):
    parallel_device.run(lambda: 1 / 0)
"""


@pytest.mark.every_backend
def test_outcomes_and_reports(run, joining, backend):
    result = run(OUTCOMES, "-n2" if backend == "threads" else f"--pdev-backend={backend}")
    result.assert_outcomes(passed=8, failed=6, skipped=1, xfailed=2)
    result.stdout.fnmatch_lines(["*::test_passes?*3ranks*"])
    for lines in [
        ["On rank 1:", "E*assert (30 + 1) == 30", "On rank 2:", "E*assert (30 + 2) == 30"],
        ["?rank 2? I am 2"],
        ["DeadlockError: the step can never finish.", "*rank 0: waits for rank 1 in recv*it.py:*"],
        ["SKIPPED*test_it.py:*not today"],
        ["Failed on rank 1 of 2: weighed"],
        ["*wrote to a read-only input*"],
        ['E*The sweep was at this fault: cancel on rank 1*only="cancel-1-0"*'],
    ]:
        result.stdout.fnmatch_lines(lines)
    if backend != "ray":  # From there, a traceback comes as text.
        result.stdout.no_fnmatch_line("*parallel_device/*.py*")


def test_a_failure_gives_its_seed_and_the_command_line_chooses_that_and_the_ranks(run):
    source = """
    @pytest.mark.spmd(mesh={"all": 4}, schedules=50)
    def test_race():
        if pdev.rank():
            collectives.send(pdev.rank(), 0)
        else:
            assert [collectives.recv(collectives.ANY) for _ in range(3)] != [2, 3, 1]

    @pytest.mark.spmd(ranks=7)
    def test_marked():
        assert pdev.size() in (1, 3)

    def test_fixture(parallel_device):
        assert len(parallel_device) in (1, 3)
    """
    result = run(source, "-k", "race")
    [option] = {line.split()[-1] for line in result.outlines if "To replay it" in line}
    run(source, "-k", "race", option).assert_outcomes(failed=1)
    earlier = f"--pdev-seed={int(option.split('=')[1]) - 1}"
    run(source, "--pdev-ranks=1,3", earlier).assert_outcomes(passed=5)


def test_bad_counts_on_the_command_line_are_refused(pytester):
    with pytest.raises(pytest.UsageError, match="is not like 4 or 2,5"):
        pytester.parseconfig("--pdev-ranks=0")


def test_a_bad_marker_is_an_error_that_names_its_test(run):
    bad = {
        "ranks=0": "ranks must",
        "ranks='2'": "ranks must",
        "ranks=[]": "ranks must",
        "ranks=10**6": "at most",
        "rank=2": "unexpected keyword",
        "ranks=3, mesh={'a': 2}": "has 2 places",
        "mesh=3": "mesh must",
        "backend='gpu'": "backend must",
        "backend=4": "Unknown backend",
        "schedules=-1": "schedules must",
        "backend='ray', schedules=2": "not Ray",
    }
    source = "".join(
        f"@pytest.mark.spmd({arguments})\ndef test_{index}(): pass\n"
        for index, arguments in enumerate(bad)
    )
    source += "class TestOld(unittest.TestCase):\n  @pytest.mark.spmd\n  def test_x(self): pass\n"
    result = run(source + "def test_fine(): pass")
    result.assert_outcomes(errors=len(bad) + 1, passed=1)
    result.stdout.fnmatch_lines(
        [f"test_it.py::test_{i}: bad spmd marker: *{text}*" for i, text in enumerate(bad.values())]
    )


def test_other_projects_load_neither_numpy_nor_ray(pytester):
    pytester.makepyfile(
        """
        import sys
        def test_light():
            assert "parallel_device._plugin" in sys.modules
            assert not {"numpy", "ray", "parallel_device._api"} & sys.modules.keys()
        """
    )
    command = [sys.executable, "-m", "pytest", "-p", "parallel_device"]
    subprocess.run(command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, check=True, timeout=60)


def test_the_manuals_example_fails_as_printed_and_its_fix_passes(pytester, monkeypatch):
    page = (ROOT / "docs/testing.md").read_text()
    racy, swept, *_ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    pytester.makepyfile(test_losses=racy)
    for name in "CI", "BUILD_NUMBER":  # pytest prints more there.
        monkeypatch.delenv(name, raising=False)
    output = "\n".join(map(str.rstrip, pytester.runpytest_subprocess("-q").outlines))
    shown = re.findall(r"```text\n(.*?)```", page, re.DOTALL)[0]
    assert all(part in output for part in shown.split("...\n"))
    fixed = re.sub(r"(epoch, 0|ANY)\)", r"\1, tag=epoch)", racy)
    pytester.makepyfile(test_losses=fixed + swept)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)

"""The command, in processes of its own."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from parallel_device._cli import main

pytestmark = pytest.mark.slow
COMMAND = Path(sys.executable).with_name("parallel-device")
PRELUDE = "import sys\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\n"


@pytest.fixture
def start(tmp_path, joining):
    """The program is `job.py`, and its own lines begin at 4."""
    started = []

    def launch(source, *words, backend="threads", **environment):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(source).lstrip())
        command = [COMMAND, "mpiexec", "-n", "2", "--backend", backend, *(words or ["job.py"])]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {"cwd": tmp_path, "env": os.environ | environment, "text": True}
        started.append(subprocess.Popen(command, **pipes, **options))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def outcome(process, typed=""):
    out, err = process.communicate(typed, timeout=100)
    return process.returncode, out, err


@pytest.mark.every_backend
def test_each_rank_runs_a_script_of_its_own(start, tmp_path, backend):
    (tmp_path / "state.py").write_text("from mpi4py import MPI\nrank = MPI.COMM_WORLD.rank")
    program = """
        import atexit, dataclasses, state
        @dataclasses.dataclass
        class Note:
            sender: int
        notes = comm.allgather(Note(state.rank))
        assert notes == [Note(0), Note(1)] and __name__ == "__main__"
        open(f"left open {comm.rank}", "w").write("flushed")
        atexit.register(print, "bye")
        print(state.rank, sys.argv, repr(sys.stdin.read()))
        for _ in range(500):
            print(*[comm.rank] * 40)
    """
    job = start(program, "job.py", "-n", "a b", backend=backend)
    status, out, err = outcome(job, "typed\n")
    lines = ["0 ['job.py', '-n', 'a b'] 'typed\\n'", "1 ['job.py', '-n', 'a b'] ''", "bye", "bye"]
    lines += [" ".join(digit * 40) for digit in "01"] * 500
    assert (status, sorted(out.splitlines())) == (0, sorted(lines)), err
    assert (tmp_path / "left open 1").read_text() == "flushed"


@pytest.mark.parametrize("words", ["-m job x", "python -m mpi4py job.py x", "python3 -m job x"])
def test_the_ways_to_name_a_program(start, words):
    status, out, _ = outcome(start("print(__name__, sys.argv[1:])", *words.split()))
    assert (status, out) == (0, "__main__ ['x']\n" * 2)


ENDINGS = [
    ("1 / comm.rank", 1, 'Rank 0 failed.\nTraceback (most recent call last):\n  File "'),
    ("comm.rank and sys.exit(4)", 4, "Rank 1 exited with status 4."),
    ("comm.rank and comm.Abort(3)", 3, "Abort at job.py:4: the job was aborted with code 3"),
    ("comm.rank and sys.exit()", 1, "waits for rank 1 in Barrier() at job.py:5"),
    ("import mpi4py.futures", 1, "UnimplementedError: mpi4py.futures, at job.py:4"),
]


@pytest.mark.parametrize("line, wanted, message", ENDINGS)
def test_one_rank_ends_the_job(start, line, wanted, message):
    status, _, err = outcome(start(f"{line}\ncomm.Barrier()"))
    assert status == wanted and message in err and "parallel_device/" not in err


@pytest.mark.every_backend
def test_a_rank_that_is_busy_does_not_hold_up_a_failure(start, real_backend):
    program = "import threading\ncomm.barrier()\nthreading.Event().wait() if comm.rank else 1 / 0"
    status, _, err = outcome(start(program, backend=real_backend))
    assert status == 1 and 'job.py", line 6' in err and "ZeroDivisionError" in err


def test_reliance_on_buffering_is_found_on_request(start):
    program = "comm.send(1, 1 - comm.rank)\ncomm.recv()"
    assert outcome(start(program))[0] == 0
    status, _, err = outcome(start(program, "--synchronous-sends", "job.py"))
    assert status == 1 and "send(tag=0) at job.py:4" in err and "rely on buffering" in err


def test_ctrl_c_leaves_no_process(start):
    program = "import threading\ncomm.barrier()\nprint('up')\nthreading.Event().wait()"
    job = start(program, backend="ray", RAY_ADDRESS="")
    assert job.stdout.readline() == "up\n"
    descendants = psutil.Process(job.pid).children(recursive=True)
    job.send_signal(signal.SIGINT)
    status, _, err = outcome(job)
    assert (status, err.splitlines()[-1]) == (130, "Interrupted.") and len(descendants) > 2
    alive = psutil.wait_procs(descendants, timeout=20)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_a_trace_has_the_users_lines(start, tmp_path):
    assert outcome(start("comm.allreduce(1)", "--trace", "job.json", "job.py"))[0] == 0
    events = json.loads((tmp_path / "job.json").read_text())["traceEvents"]
    calls = [event for event in events if "all_reduce" in event["name"]]
    assert len(calls) >= 2 and all("job.py:4" in str(event) for event in calls)


@pytest.mark.parametrize(
    "words, cause",
    [
        ("-n 2", "name a script or a module"),
        ("absent.py", "there is no script 'absent.py'"),
        ("--trace absent/t.json -m job", "a folder that exists"),
        ("--backend threads --address a:1 -m job", "needs --backend ray"),
    ],
)
def test_bad_arguments(capsys, words, cause):
    with pytest.raises(SystemExit):
        main(["mpiexec", *words.split()])
    assert cause in capsys.readouterr().err

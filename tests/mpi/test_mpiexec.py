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

import parallel_device as pdev
from parallel_device._backends.ray.open_files import OpenFile
from parallel_device._cli import main
from parallel_device._cli.mpiexec.job import Job
from parallel_device._cli.mpiexec.silence import is_silent
from parallel_device._cli.mpiexec.streams import Taps
from parallel_device._cli.mpiexec.supervisor import Processes
from parallel_device._cli.programs import read_program
from parallel_device._rank.sightings import IDLE, Sighting

pytestmark = pytest.mark.slow
COMMAND = Path(sys.executable).with_name("parallel-device")
NO_PIPE = OpenFile(0, 0, 0)  # As one of the driver's looks from another machine.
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


LAST_WORDS = """
    import atexit, concurrent.futures, os, threading, weakref
    other, is_over = 1 - comm.rank, threading.Event()
    def swap(word):
        print(comm.sendrecv(word, other, len(word), None, other, len(word)), file=log)
    class Pool:
        def __del__(self):
            swap("the last object")
    log, pool = open(f"log {os.environ['PMI_RANK']}", "w"), Pool()
    atexit.register(swap, "a handler")
    work = concurrent.futures.ThreadPoolExecutor(1)
    first = work.submit(lambda: (is_over.wait(), swap("work")))
    threading.Thread(target=lambda: (first.result(), swap("a thread"))).start()
    threading.Thread(target=comm.recv, args=(None, other, 99), daemon=True).start()
    threading.Thread(target=comm.irecv(None, other, 98).wait, daemon=True).start()
    comm.send("unread", other, 77)
    print("optimized" * sys.flags.optimize, end="")
    is_over.set()
"""


@pytest.mark.every_backend
def test_a_rank_ends_as_python_does_while_mpi_works(start, tmp_path, real_backend):
    job = start(LAST_WORDS, "--tag-output", "python", "-O", "job.py", backend=real_backend)
    status, out, err = outcome(job)
    assert (status, sorted(out.splitlines())) == (0, ["[0] optimized", "[1] optimized"]), err
    assert err.startswith("Warning: a message was never received") and "send(tag=77)" in err
    for rank in range(2):
        said = (tmp_path / f"log {rank}").read_text().splitlines()
        assert said == ["work", "a thread", "a handler", "the last object"]


def test_what_native_code_writes_is_tagged_on_ray(start):
    program = """
        import os
        if comm.rank:
            print("first")
            os.write(1, b"sec"), os.write(1, b"ond\\n"), os.write(2, b"unfinished")
        else:
            input(), print(input("name? "))
    """
    job = start(program, "--tag-output", "job.py", backend="ray")
    assert read_through(job.stdout, "second") == "[1] first\n[1] second\n"
    print(file=job.stdin, flush=True)
    assert job.stdout.read(10) == "[0] name? "
    assert outcome(job, "typed\n") == (0, "[0] typed\n", "[1] unfinished\n")


def test_on_threads_ranks_share_a_distribution_wherever_it_is_installed(start, tmp_path):
    (info := tmp_path / "packages" / "shared-1.0.dist-info").mkdir(parents=True)
    (info / "RECORD").write_text("shared/__init__.py,,\n")
    (info.parent / "shared").mkdir()
    for name in "shared/__init__", "own":
        (info.parent / f"{name}.py").write_text("import atexit\natexit.register(print, __name__)")
    job = start("import own, shared", PYTHONPATH=os.pathsep.join([str(info.parent), *sys.path]))
    assert outcome(job) == (0, "own\nown\nshared\n", "")


def test_a_ranks_children_and_unknown_threads(start):
    program = """
        import _thread, multiprocessing, os, threading
        def size(name):
            return name, comm.size
        if __name__ == "__main__":
            if not (pid := os.fork()):
                sys.exit(3)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
            def send_late():
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    comm.send(pool.apply(size, ["child"]), 1 - comm.rank)
            _thread.start_new_thread(send_late, ())
            print(*comm.recv(), end="")
            comm.barrier()
            os._exit(0)
    """
    assert outcome(start(program, backend="ray"))[:2] == (0, "child 1\n" * 2)


def test_on_threads_a_rank_exits_alone(start):
    program = (
        "import os\ncomm.rank or os._exit(0)\nprint(sum(map(MPI.COMM_SELF.bcast, range(999))))"
    )
    assert outcome(start(program))[:2] == (0, "498501\n")


def test_a_signal_reaches_handlers_that_may_still_call_mpi(start):
    program = """
        import signal, threading
        asked = threading.Event()
        signal.signal(signal.SIGTERM, lambda *args: asked.set())
        comm.barrier()
        comm.rank or print("up")
        asked.wait()
        total = comm.reduce(21)
        comm.rank or print(total)
    """
    job = start(program, "--cpus-per-rank", "0.5", "job.py", backend="ray")
    assert job.stdout.readline() == "up\n"
    job.terminate()
    assert outcome(job) == (0, "42\n", "")


def test_a_job_goes_through_ray_where_nodes_may_not_connect(cluster, tmp_path, capfd):
    program = """
        import numpy as np
        comm.Allreduce(MPI.IN_PLACE, x := np.ones(10**6))
        print(x.min(), comm.sendrecv(x, 1 - comm.rank).size)
    """
    (path := tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(program))
    apart = [f"/job:worker/task:{task}/device:CPU:0" for task in range(2)]
    with pdev.ParallelDevice(apart, backend=pdev.Ray(direct=False)) as dev:
        job, taps = Job(read_program([str(path)]), False, False, False), Taps((NO_PIPE,) * 3)
        ranks = Processes(dev, job, taps)
        ranks.run(pdev.CancellationManager(), 60)
        assert [ending.failure for ending in ranks.dismiss(False, True)] == [None, None]
    assert capfd.readouterr().out == "2.0 1000000\n" * 2


@pytest.mark.parametrize(
    "words", ["-m job x", "python -m mpi4py job.py x", "python3 -um job x", ". x"]
)
def test_the_ways_to_name_a_program(start, tmp_path, words):
    (tmp_path / "__main__.py").symlink_to("job.py")
    status, out, _ = outcome(start("print(__name__, sys.argv[1:])", *words.split()))
    assert (status, out) == (0, "__main__ ['x']\n" * 2)


ENDINGS = [
    ("1 / comm.rank", 1, 'Rank 0 failed.\nTraceback (most recent call last):\n  File "'),
    ("comm.rank and sys.exit(4)", 4, "Rank 1 exited with status 4."),
    ("comm.rank and comm.Abort(3)", 3, "Abort at job.py:4: the job was aborted with code 3"),
    ("comm.rank and sys.exit()", 1, "waits for rank 1 in Barrier() at job.py:5"),
    ("import mpi4py.bench", 1, "mpi4py.bench, at job.py:4"),
]


@pytest.mark.parametrize("line, wanted, message", ENDINGS)
def test_one_rank_ends_the_job(start, line, wanted, message):
    status, _, err = outcome(start(f"{line}\ncomm.Barrier()"))
    assert status == wanted and message in err and "parallel_device/" not in err


@pytest.mark.every_backend
def test_a_rank_that_is_busy_does_not_hold_up_a_failure(start, tmp_path, real_backend):
    program = """
        import threading
        (log := open(f"log {comm.rank}", "w")).write("kept")
        sys.excepthook = lambda kind, *rest: log.write(f" {kind.__name__}")
        comm.barrier()
        threading.Event().wait() if comm.rank else 1 / 0
    """
    status, _, err = outcome(start(program, backend=real_backend))
    assert status == 1 and 'job.py", line 8' in err and "ZeroDivisionError" in err
    logs = [(tmp_path / f"log {rank}").read_text() for rank in range(2)]
    assert logs == ["kept ZeroDivisionError", "kept"]


def test_abort_from_a_thread_prints_only_its_line(start):
    program = (
        "import threading\ncomm.rank and threading.Thread(target=comm.Abort, args=[3]).start()"
    )
    assert outcome(start(program)) == (
        3,
        "",
        "the job was aborted with code 3. Raised on rank 1.\n",
    )


def test_a_timeout_ends_the_job(start):
    program = "import threading\nthreading.Event().wait() if comm.rank else comm.barrier()"
    status, _, err = outcome(start(program, "--timeout", "1", "job.py"))
    assert status == 124 and "The job passed its timeout of 1 s" in err
    assert "Where the ranks were:" in err


POLLING = """
    import signal, time
    if comm.rank and sys.argv[1:] == ["ray"]:
        signal.signal(signal.SIGUSR1, lambda *args: print("handled"))
    comm.barrier()
    comm.rank or print("up")
    while not comm.Iprobe():
        time.sleep(0.001)
"""
SHORT_MINUTE = """
    import sys
    if "mpiexec" in sys.argv:
        from parallel_device._cli.mpiexec import silence
        from parallel_device._driver import step, whereabouts
        silence.SILENT_SECONDS = 0.6
        step.GRACE_SECONDS = whereabouts.PATIENCE_SECONDS = 60  # So that load hides no answer.
"""


def read_through(stream, last):
    lines = [stream.readline()]
    while last not in lines[-1]:
        assert lines[-1], lines
        lines.append(stream.readline())
    return "".join(lines)


@pytest.mark.every_backend
def test_the_ranks_say_where_they_poll(start, tmp_path, real_backend):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(textwrap.dedent(SHORT_MINUTE))
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    job = start(POLLING, "job.py", real_backend, backend=real_backend, PYTHONPATH=path)
    assert job.stdout.readline() == "up\n"
    assert "may be stuck" in read_through(job.stderr, 'job.py", line')
    job.send_signal(signal.SIGUSR1)
    read_through(job.stderr, "Where the ranks are:")
    read_through(job.stderr, 'job.py", line')
    if real_backend == "ray":  # Rank 0 has no handler, and must live on.
        assert job.stdout.readline() == "handled\n"
    job.send_signal(signal.SIGINT)
    err = read_through(job.stderr, "Interrupted.")
    assert 'job.py", line' in err.partition("Where the ranks were:")[2] and "stuck" not in err
    assert "parallel_device/" not in err and outcome(job)[0] == 130


@pytest.mark.parametrize(
    ("other", "is_said"),
    [
        ([Sighting(vain_polls=n) for n in (1, 2, 3)], True),
        ([Sighting(is_waiting=True)] * 3, True),
        ([IDLE] * 3, True),
        ([Sighting()] * 3, False),
        ([Sighting(vain_polls=n) for n in (0, 1, 1)], False),
        ([Sighting(vain_polls=n, exchanges=n // 3) for n in (1, 2, 3)], False),
    ],
)
def test_a_rank_that_computes_or_sends_breaks_the_silence(other, is_said):
    looks = [{0: Sighting(vain_polls=polls), 1: own} for polls, own in enumerate(other)]
    assert is_silent(*looks) == is_said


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
        ("python -Z job.py", "option -Z not recognized"),
        ("--timeout 0 -m job", "more than zero"),
        ("--backend threads --gpus-per-rank 1 -m job", "--gpus-per-rank needs --backend ray"),
        ("--trace absent/t.json -m job", "a folder that exists"),
        ("--backend threads --address a:1 -m job", "needs --backend ray"),
    ],
)
def test_bad_arguments(capsys, words, cause):
    with pytest.raises(SystemExit):
        main(["mpiexec", *words.split()])
    assert cause in capsys.readouterr().err

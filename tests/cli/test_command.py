import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import parallel_device as pdev
from parallel_device._cli import bench, main

QUICK = ["bench", "--min-bytes", "20", "--max-bytes", "80"]


@pytest.mark.parametrize("kind", bench.COLLECTIVES)
@pytest.mark.slow
def test_each_collective_as_json(kind, capsys):
    assert main([*QUICK, "--collective", kind, "--devices", "3", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["collective"], report["devices"]) == (kind, 3)
    assert [(row["nbytes"], row["wrong"]) for row in report["results"]] == [(20, 0), (80, 0)]
    row = report["results"][0]
    share = {"all_reduce": 4 / 3}.get(
        kind, 1 if kind in ("broadcast", "reduce", "scan", "send") else 2 / 3
    )
    assert row["bus_bandwidth"] == pytest.approx(share * row["algorithm_bandwidth"])


def test_the_table(real_backend, capsys):
    assert main([*QUICK, "--backend", real_backend]) == 0
    _, header, *rows = capsys.readouterr().out.splitlines()
    assert "busbw, GB/s" in header and [row.split()[0] for row in rows] == ["20", "80"]


def test_across_nodes_up_to_the_largest_size(cluster, capsys):
    options = "--backend", "ray", "--placement", "strict_spread", "--max-bytes", "100", "--json"
    assert main([*QUICK, *options]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [row["nbytes"] for row in results] == [20, 80, 100]


def test_wrong_values_are_counted_and_fail_the_command(monkeypatch, capsys):
    monkeypatch.setattr(pdev.collectives, "all_reduce", lambda x: x)
    assert main(QUICK) == 1
    assert capsys.readouterr().out.split()[-1] == "39"


@pytest.mark.slow
def test_the_machine_file_opens_in_the_simulator(tmp_path, monkeypatch):
    monkeypatch.setattr("parallel_device._cli.calibrate._ALL_REDUCE_BYTES", [4, 2**24])
    assert main([*QUICK, "--machine", str(tmp_path / "mine.toml")]) == 0
    machine = pdev.Simulator(tmp_path / "mine.toml").machine
    assert machine.name == "mine" and machine.sources["link_bandwidth"].startswith("measured")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-bytes", "lots"], "'lots' is not a size"),
        (["--max-bytes", "999G"], "not a size from 4 to 64G"),
        (["--min-bytes", "1MiB", "--max-bytes", "1k"], "more than"),
        (["--address", "127.0.0.1:1"], "needs --backend ray"),
        (["--placement", "spread"], "needs --backend ray"),
        (["--machine", "."], "a file name"),
        (["--devices", "0"], "at least 1"),
    ],
)
def test_bad_options_are_named(options, cause, capsys):
    with pytest.raises(SystemExit) as caught:
        raise SystemExit(main(["bench", *options]))
    assert caught.value.code and cause in capsys.readouterr().err


@pytest.mark.slow
def test_run_gives_a_script_its_device_its_arguments_and_its_status(tmp_path):
    (tmp_path / "sizes.py").write_text("LARGE = 2**20")
    (script := tmp_path / "my script.py").write_text(
        "import sys, sizes, parallel_device.numpy as np\n"
        "x = np.ones(sizes.LARGE)\n"
        "print(__name__, sys.argv[1:], len(x.local.shapes), x.sum())\n"
        "x[2**20]"
    )
    command = [Path(sys.executable).with_name("parallel-device"), "run", "--devices", "1"]
    options = "--backend", "threads", script, "--devices", "7"
    done = subprocess.run([*command, *options], capture_output=True, text=True, timeout=100)
    assert done.stdout == "__main__ ['--devices', '7'] 1 1048576.0\n"
    assert done.returncode == 1 and "IndexError" in done.stderr and "_cli" not in done.stderr


@pytest.mark.slow
def test_run_keeps_the_script_as_main_until_python_ends(tmp_path):
    (tmp_path / "main.py").write_text(
        "import atexit, pickle, sys\n"
        "class Note: pass\n"
        "atexit.register(lambda: print(pickle.loads(pickle.dumps(Note)).__name__, sys.argv))"
    )
    command = Path(sys.executable).with_name("parallel-device"), "run", "main.py"
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "Note ['main.py']\n"


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "spec"), [("threads", None), ("simulator", 0)])
def test_run_changes_the_import_in_the_programs_own_modules_alone(tmp_path, backend, spec):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "package.py").write_text("import numpy")
    (tmp_path / "explicit.py").write_text("import numpy\ndef later(): import parallel_device")
    (tmp_path / "helper.py").write_text("import numpy.fft\nfrom numpy.random import rand")
    (tmp_path / "main.py").write_text(
        "import sys; sys.path.append('site-packages')\n"
        "import numpy.lib.stride_tricks as tricks, explicit, helper, package\n"
        "print(*(m.__name__ for m in (tricks, helper.numpy, explicit.numpy, package.numpy)))\n"
        "print(helper.rand(2**20).spec)"
    )
    command = Path(sys.executable).with_name("parallel-device"), "run", "--backend", backend
    words = subprocess.check_output([*command, "main.py"], cwd=tmp_path, text=True).split()
    ours = "parallel_device.numpy"
    assert words == [f"{ours}.lib.stride_tricks", ours, "numpy", "numpy", str(spec)]


def test_run_names_a_missing_script(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--backend", "ray", "absent.py"])
    assert "there is no script 'absent.py'" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["bench", "run loop.py", "mpiexec --backend threads loop.py", "mpiexec -n 2 loop.py"]
)
def test_output_that_is_cut_off_ends_it_quietly(tmp_path, words):
    (tmp_path / "loop.py").write_text("while True: print('y')")
    command = [Path(sys.executable).with_name("parallel-device"), *words.split()]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path}
    with subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": ""}, **options) as process:
        try:
            process.stdout.readline()
            process.stdout.close()
            assert (process.wait(100), process.stderr.read()) == (141, b"")
        finally:
            process.kill()


@pytest.mark.slow
def test_run_says_where_the_program_is_on_sigusr1(tmp_path):
    (tmp_path / "main.py").write_text(
        "import sys, parallel_device as pdev\n"
        "def step(): pdev.rank() or print('up', flush=True) or sys.stdin.read()\n"
        "pdev.ParallelDevice(2).run(step)"
    )
    command = Path(sys.executable).with_name("parallel-device"), "run", "main.py"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGUSR1)
        said = list(itertools.takewhile(lambda line: "in step" not in line, process.stderr))
        process.communicate("", timeout=100)
    line = f'  File "{tmp_path / "main.py"}", line 3, in <module>\n'
    assert said[:2] == ["Where the program is:\n", line]
    assert "Where the ranks are:\n" in said and process.returncode == 0

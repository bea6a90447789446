import re
import sys

import cluster as cluster_demo
import clustering
import digits
import drill
import generate
import halo
import layouts
import llama
import numpy as np
import pytest
import resume
import straggler
import waves
from helpers import run_command
from soak import race, soak

import parallel_device as pdev

pytestmark = pytest.mark.slow


def run_main(demo, monkeypatch, capsys, *options):
    monkeypatch.setattr(sys, "argv", ["demo", *options])
    demo.main()
    return capsys.readouterr().out


def test_digits(real_backend, monkeypatch, capsys):
    out = run_main(digits, monkeypatch, capsys, "--backend", real_backend, "--devices", "3")
    assert "epoch 30" in out and "trained on one device" in out


def test_digits_names_a_bad_option(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="at least 1"):
        run_main(digits, monkeypatch, capsys, "--devices", "0")


@pytest.mark.every_backend
def test_resume(real_backend, monkeypatch, capsys):
    out = run_main(resume, monkeypatch, capsys, "--backend", real_backend, "--devices", "2")
    assert "healed the weights" in out and "Shrank to 1 ranks" in out and "on one device" in out


def test_drill(real_backend, monkeypatch, capsys):
    out = run_main(drill, monkeypatch, capsys, "--backend", real_backend, "--devices", "2")
    assert out.count("The next all-reduce was right") == len(drill.DRILLS)


def test_straggler(monkeypatch, capsys):
    out = run_main(straggler, monkeypatch, capsys, "--backend", "threads", "--rounds", "8")
    assert re.search(r"Waiting: .* 0 rounds skipped", out) and "weights are equal" in out


def test_a_few_races_to_cancel(quad):
    tally = race(quad, races=600, seed=1)
    assert tally["cancelled"] and tally["completed"] and not tally["split outcomes"]


def test_halo(monkeypatch, capfd):
    out = run_main(halo, monkeypatch, capfd, "--backend", "threads", "--devices", "3")
    assert out.count("The peak is 0.039869, and the total 1.000000.") == 2


def test_regression(cluster, monkeypatch, capsys):
    # Importing the demo sets this, which would otherwise split small arrays in all other tests.
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    import regression

    out = run_main(regression, monkeypatch, capsys, "--rows", "80000")
    assert "(40000, 32)" in out and re.search(r"R\^2 = 0\.9", out)


def test_waves_gives_numpys_picture(devices, monkeypatch, capsys, tmp_path):
    with pdev.default_device(devices("threads", 3), min_shard_bytes=0):
        run_main(waves, monkeypatch, capsys, "--size", "60", "--picture", f"{tmp_path}/ours.png")
    monkeypatch.setattr(waves, "np", np)
    run_main(waves, monkeypatch, capsys, "--size", "60", "--picture", f"{tmp_path}/numpys.png")
    assert (tmp_path / "ours.png").read_bytes() == (tmp_path / "numpys.png").read_bytes()


@pytest.mark.every_backend
def test_stencil_and_sort(quad, capsys):
    cluster_demo.run_both(quad)
    assert capsys.readouterr().out.count("It equals NumPy's result") == 2


def test_clustering(real_backend, monkeypatch, capsys):
    out = run_main(clustering, monkeypatch, capsys, "--backend", real_backend, "--devices", "2")
    assert "Both match NumPy" in out


@pytest.mark.parametrize("name", layouts.LAYOUTS)
def test_layouts(devices, backend, name, capsys):
    layouts.check(devices(backend, 4, mesh={"data": 2, "model": 2}), name)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+),", capsys.readouterr().out).groups())
    assert last < first


def test_tensor_parallel_generation(devices, backend):
    shapes = {"wte.weight": (11, 12), "wpe.weight": (8, 12), "ln_f.weight": 12, "ln_f.bias": 12}
    linear = {"attn.c_attn": (12, 36), "attn.c_proj": (12, 12), "mlp.c_fc": (12, 18)}
    for name, shape in {**linear, "mlp.c_proj": (18, 12), "ln_1": (12,), "ln_2": (12,)}.items():
        for layer in range(2):
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[-1]}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    logits, texts = [], []
    for dev in [devices("threads", 1), devices(backend, 4, mesh={"data": 2, "model": 2})]:
        local, prompt = generate.shard_weights(dev, weights, heads=6), np.array([10, 0, 4])
        logits.append(dev.run(generate.next_token_logits, local, prompt).numpy())
        texts.append(dev.run(generate.generate, local, prompt, 4).tolist())
    np.testing.assert_allclose(*logits)
    assert texts[0] == texts[1] and len(texts[0]) == 7


def test_llama(tmp_path):
    options = "--devices", "8", "--layers", "1", "--plot", str(tmp_path / "llama.png")
    out = run_command(sys.executable, llama.__file__, *options)  # Its pool forks.
    assert re.findall(r"(\d x \d) x 1 .* yes", out) == ["8 x 1", "2 x 4", "1 x 8"]
    assert (tmp_path / "llama.png").exists()


@pytest.mark.every_backend
def test_a_short_soak(quad, setting):
    tally = soak(quad, rounds=200 if setting == "threads" else 30, seed=2)
    assert (tally["hangs"], tally["wrong values"], tally["leaks"]) == (0, 0, 0)
    assert tally["succeeded"] and tally["failed as planned"]


def test_the_soak_says_where_the_ranks_of_a_hang_were(signal, monkeypatch, capsys):
    def stuck_for_good(*args):
        never.wait()

    never = signal()
    monkeypatch.setattr("soak.program", stuck_for_good)
    monkeypatch.setattr("soak.HANG_SECONDS", 0.5)
    monkeypatch.setattr("soak.FAULTS", {"stall": 100})
    with pdev.ParallelDevice(4) as dev:
        assert soak(dev, rounds=1, seed=0)["hangs"] == 1
    report = capsys.readouterr().err
    assert "passed its timeout" in report and report.count("in stuck_for_good") == 4

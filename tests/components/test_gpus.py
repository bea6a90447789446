"""The GPU component: over the fake CuPy everywhere, and on a card where there is one."""

import functools
import re
import sys
import types
import warnings

import autograd.numpy as anp
import digits
import gpu as benchmark
import gpus
import numpy as np
import pytest
import waves
from _two_nodes import NODE
from gpus import cupy  # noqa: F401
from helpers import assert_same, kill
from programs import Program
from test_strict_steps import COLLECTIVES, VALUES, state_on

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device import _cli, collectives, errors, variables
from parallel_device._backends.ray.cluster.private import private_environment
from parallel_device._base import nests
from parallel_device._rank import accelerator
from parallel_device._rank.gpu import GpuComponent
from parallel_device._sharding import placement

# ruff: noqa: F811
X = np.random.default_rng(0).random((61, 9))


@pytest.fixture
def trio(cupy):
    """Two ranks share a card. The third has the last one, which may be the same."""
    last = cupy.cuda.runtime.getDeviceCount() - 1
    with pdev.ParallelDevice(["GPU:0", "GPU:0", f"gpu:{last}"], timeout=100) as dev:
        yield dev


@pytest.fixture
def downloads(monkeypatch):
    """The size of each block that comes to the host."""
    sizes, download = [], GpuComponent.download
    monkeypatch.setattr(
        GpuComponent, "download", lambda *a: sizes.append(a[1].size) or download(*a)
    )
    return sizes


def test_each_rank_has_its_card_and_a_stream_of_its_own(trio, cupy):
    seen = {}

    def step(x):
        seen[pdev.rank()] = (
            type(x),
            x.device.id,
            cupy.cuda.Device().id,
            cupy.cuda.get_current_stream(),
        )
        return x + 1

    before = cupy.cuda.get_current_stream()
    assert_same(trio.concatenate(trio.run(step, trio.split(X)) * 2), (X + 1) * 2)
    for rank, name in enumerate(trio.components):
        assert seen[rank][:3] == (cupy.ndarray, int(name[4:]), int(name[4:]))
    assert len({before, *(own[3] for own in seen.values())}) == 4
    assert cupy.cuda.get_current_stream() == before


def test_a_step_may_return_arrays_of_any_kind_and_from_any_card(trio, cupy):
    class Exported:
        def __init__(self, array, kind):
            self.held, self._kind = array, kind

        def __dlpack_device__(self):
            return self._kind, 0

        def __dlpack__(self, **options):
            return self.held.__dlpack__(**options)

    def step():
        with cupy.cuda.Device(0):
            first = cupy.arange(6.0)[::2]
        with cupy.cuda.Stream():
            aside = cupy.arange(3.0) * 2
        host = np.array([0, 2, 4.0])
        return first, aside, host, Exported(host, 1), Exported(first, 2)

    for result in trio.run(step):
        assert_same((result + 1).numpy(), [1.0, 3, 5])


def test_a_failed_step_changes_nothing(trio, cupy):
    v, x = pdev.Variable(np.ones(2), device=trio), trio.replicate(np.ones(2))

    def step(x):
        x[...] = v.read()[...] = 5
        v.assign_add(x)
        cupy.empty(2**45 if pdev.rank() == 2 else 1)
        collectives.barrier()

    with pytest.raises(errors.ResourceExhaustedError, match=r"GPU:\d is full"):
        trio.run(step, x)
    with pytest.raises(errors.CollectiveMismatchError):
        trio.run(lambda: collectives.all_reduce(cupy.ones(1 + pdev.rank())))
    assert_same(v.numpy(), np.ones(2))
    assert_same(collectives.all_reduce(x).numpy(), np.full(2, 3.0))


def test_collectives_go_from_card_to_card(trio, devices, downloads):
    def step(x, large):
        results = {
            name: own(x) for name, own in COLLECTIVES.items() if name not in ("scan", "all_to_all")
        }
        results["large"] = collectives.all_reduce(large.T), collectives.all_gather(large, 1)
        results["dealt"] = collectives.all_to_all(x, 1, 0)
        assert {type(leaf) for leaf in nests.leaves_of(results)} == {type(x)}
        return results

    host, large = devices("threads", 3), (np.arange(140_000) % 9).reshape(-1, 4).astype("f2")
    got, wanted = (dev.run(step, dev.pack(VALUES), dev.replicate(large)) for dev in (trio, host))
    assert not downloads
    for pair in zip(*map(nests.leaves_of, (trio.unpack(got), host.unpack(wanted))), strict=True):
        assert_same(*pair)


def test_a_cpu_beside_a_gpu(cupy):
    def step(x):
        total = collectives.all_reduce(x)
        assert type(total) is [np, cupy][pdev.rank()].ndarray
        return total

    with pdev.ParallelDevice(["CPU:0", "GPU:0"]) as dev:
        assert_same(dev.run(step, dev.pack([X, X]) * 2).numpy(), X * 4)


def test_variables_are_healed_saved_and_profiled(trio, devices, tmp_path):
    v = variables.Variable(X, device=trio)
    kill(trio, 1)
    assert trio.recover(heal=[v]) == [1]
    with pdev.profile(trio) as report:
        trio.run(lambda: v.assign(collectives.all_reduce(v.read(), "max")))
    assert "all_reduce" in str(report)
    assert_same(v.numpy(), X)
    saved = variables.save(tmp_path / "a", state_on(trio, 1), wait=False).result()
    assert saved == variables.save(tmp_path / "b", state_on(devices("threads", 3), 1))
    variables.restore(tmp_path / "b", state := state_on(trio, 0))
    assert variables.save(tmp_path / "c", state) == saved


def test_derivatives_in_a_step(trio, devices):
    def step(w, x):
        def loss(w):
            hidden = anp.tanh(x @ w) * x[:, :2] + anp.dot(x, w)
            return collectives.all_reduce(anp.mean(hidden[1:] ** 2)), hidden

        (value, hidden), gradient = pdev.value_and_grad(loss, has_aux=True)(w)
        change = pdev.jvp(lambda w: loss(w)[0], (w,), (w,))[1]
        assert type(hidden) is type(gradient) is type(w)
        return value, gradient, change

    got, wanted = (
        dev.unpack(dev.run(step, dev.replicate(X[:9, :2]), dev.split(X)))
        for dev in (trio, devices("threads", 3))
    )
    for pair in zip(*map(nests.leaves_of, (got, wanted)), strict=True):
        np.testing.assert_allclose(*pair, 1e-12, strict=True)


def test_comparisons_and_reshapes_have_derivatives_on_the_card(trio, downloads):
    def step(x):
        def loss(w):
            return anp.sum(anp.concatenate([anp.where(w > 0.5, w, 0), w * (x < w)]).ravel())

        return pdev.grad(loss)(x), pdev.jvp(loss, (x,), (x,))[1]

    gradient, change = trio.run(step, trio.replicate(X))
    assert max(downloads, default=0) <= 2  # autograd gives a shape as an array.
    assert_same(gradient.numpy(), (X > 0.5) * 1.0)
    np.testing.assert_allclose(change.numpy(), X[X > 0.5].sum())


def stencil(np, u):
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25
    return u


def escape(np, x):
    z = x + 1j * x[::-1]
    z[inside] = z[inside := abs(z) < 1] ** 2 + 0.5
    z.imag = z.real
    return z


ON_THE_CARD = {
    "stencil": stencil,
    "under a mask": escape,
    "softmax": lambda np, x: np.exp(x - x.max(1, keepdims=True)).sum(0),
    "tiny singles": lambda np, x: x.astype("f4") * 1e-30 * 1e-10,
    "integers": lambda np, x: (np.arange(x.size) - 99) // 7 << 60,
    "products": lambda np, x: (2 * x @ x[0]) @ x @ (x.T @ x),
    "histogram": lambda np, x: np.histogram(x, 5, weights=x)[0],
    "picked": lambda np, x: x[x > 0.5].sum() + x[np.argmax(x, 0)],
    "transform": lambda np, x: np.fft.irfft2(np.fft.rfft2(x) * 1j),
}


@pytest.mark.parametrize("name", ON_THE_CARD)
def test_split_arrays_give_numpys_values(trio, name, monkeypatch):
    monkeypatch.setattr(accelerator, "QUIET_BYTES", 1)
    monkeypatch.setattr(accelerator, "SHORTEST_PART", 16)
    wanted = ON_THE_CARD[name](np, X.copy())
    with pdev.default_device(trio, min_shard_bytes=0), warnings.catch_warnings():
        warnings.simplefilter("error", errors.GatherWarning)
        got = ON_THE_CARD[name](pnp, pnp.array(X)).numpy()
    np.testing.assert_allclose(got, wanted, 1e-11, 1e-13 * abs(wanted).max(), strict=True)


def test_a_fused_pass_is_one_kernel(cupy, monkeypatch):
    launches, launch = [], GpuComponent.launch
    monkeypatch.setattr(GpuComponent, "launch", lambda *a: launches.append(a) or launch(*a))
    monkeypatch.setattr("parallel_device._sharding.fusion.execution._LARGE_BLOCK", 8)
    with pdev.ParallelDevice(["GPU:0"]) as dev, pdev.default_device(dev, min_shard_bytes=0):
        x = pnp.array(X)
        assert_same(
            pnp.where(x[1:] > 0.5, x[:-1] * 0.1 + x[1:], 0).numpy(),
            np.where(X[1:] > 0.5, X[:-1] * 0.1 + X[1:], 0),
        )
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("call", "named"),
    [(np.maximum.accumulate, "accumulate"), (lambda x: x.astype("g") / 3, "divide of .*float")],
)
def test_what_the_card_lacks_runs_on_the_host_with_a_warning(trio, call, named, monkeypatch):
    monkeypatch.setattr(accelerator, "QUIET_BYTES", X.nbytes // 2)
    with pdev.default_device(trio, min_shard_bytes=0), pytest.warns(errors.GatherWarning) as caught:
        assert_same(call(pnp.array(X)).numpy(), call(X))
    assert any(re.match(f".*{named}.*ran on the host", str(own.message)) for own in caught)


@pytest.mark.gpu
def test_random_programs_on_a_card():
    gpus.real_cupy()
    with pdev.ParallelDevice(["GPU:0"] * 2) as dev, pdev.default_device(dev, min_shard_bytes=0):
        for seed in range(400, 403):
            Program(seed, None).run(25)


def test_the_command_takes_names(cupy, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(placement._process, "placement", placement._process.placement)
    monkeypatch.setattr("parallel_device._cli.command.change_numpy_imports", lambda: None)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    script = tmp_path / "script.py"
    script.write_text(
        "from parallel_device import numpy\nx = numpy.ones(10**6)\n"
        "print(x.sum(), x.device.components)"
    )
    assert _cli.main(["run", "--devices", "GPU:0,GPU:0", str(script)]) == 0
    placement._process.placement.device.close()
    assert capsys.readouterr().out == "1000000.0 ('GPU:0', 'GPU:0')\n"


def test_the_demos(cupy, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(digits, "EPOCHS", 1)
    with pdev.ParallelDevice(["GPU:0"] * 2) as dev:
        trainer = digits.Trainer(dev, data := digits.Digits(*(x[:200] for x in digits.load()[0])))
        trainer.epoch(1)
        digits.check_against_one_device(trainer.weights(), data)
    for name, options in ("host", []), ("card", ["--devices", "GPU:0"]):
        picture = ["--size", "12", "--picture", f"{tmp_path}/{name}.png"]
        monkeypatch.setattr(sys, "argv", ["waves", *picture, *options])
        monkeypatch.setattr(
            pdev, "default_device", functools.partial(placement.default_device, min_shard_bytes=0)
        )
        waves.main()
    assert (tmp_path / "host.png").read_bytes() == (tmp_path / "card.png").read_bytes()


def test_the_benchmark(cupy, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu", "Matrix product", "--shrink", "250", "--rounds", "1"])
    monkeypatch.setitem(sys.modules, "jax", None)
    split = functools.partial(placement.default_device, min_shard_bytes=0)
    monkeypatch.setattr(pdev, "default_device", split)
    benchmark.main()
    assert re.search(r"Matrix product( +\S+){5}\n.*\nA fused stencil", capsys.readouterr().out)


# The fake's arrays count as the user's own objects, whose changes a worker reports.
@pytest.mark.filterwarnings("ignore:.*changed the StrictArray")
def test_ranks_on_ray_share_the_card_that_they_name(cupy, cluster, request):
    import ray

    with private_environment():
        node = cluster.add_node(**NODE, num_gpus=1)
    request.addfinalizer(lambda: cluster.remove_node(node))

    def step(x):
        ids = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        return collectives.all_reduce(x), len(ids), isinstance(x, np.ndarray)

    with pdev.ParallelDevice(["GPU:0", "CPU:0", "GPU:0"], backend="ray") as dev:
        total, cards, are_numpys = dev.run(step, dev.pack([X] * 3))
        assert_same(total.numpy(), X + X + X)
        assert dev.unpack(cards) == [1, 0, 1] and dev.unpack(are_numpys) == [False, True, False]
        assert not ray.available_resources().get("GPU")
        with pdev.default_device(dev, min_shard_bytes=0):
            assert_same(stencil(pnp, pnp.array(X)).numpy(), stencil(np, X.copy()))
    with pytest.raises(errors.ResourceExhaustedError, match="need 2 GPU, but the cluster has 1"):
        pdev.ParallelDevice(["GPU:0", "GPU:1"], backend=pdev.Ray(startup_timeout=0.1))


def _failing_with(status):
    def count():
        error = RuntimeError("It failed.")
        error.status = status
        raise error

    return count


@pytest.mark.parametrize(
    ("count", "words"),
    [
        (None, r"GPU:1 needs CuPy.*parallel-device\[cuda\]"),
        (_failing_with(35), "GPU:1 needs an NVIDIA driver"),
        (_failing_with(100), "shows 0 cards"),
        (lambda: 1, "needs card number 1.*shows 1 card,"),
    ],
)
def test_the_error_says_what_is_missing(count, words, monkeypatch):
    cuda = types.SimpleNamespace(runtime=types.SimpleNamespace(getDeviceCount=count))
    monkeypatch.setitem(sys.modules, "cupy", count and types.SimpleNamespace(cuda=cuda))
    with pytest.raises(errors.ParallelDeviceError, match=words):
        pdev.ParallelDevice(["CPU:0", "GPU:1"])


def test_a_simulator_takes_no_real_gpu():
    with pytest.raises(errors.InvalidArgumentError, match="Give a simulator a count"):
        pdev.ParallelDevice(["GPU:0"], backend=pdev.Simulator("h100"))

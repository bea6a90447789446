import pytest
from helpers import finish, start_python

import parallel_device as pdev
from parallel_device import errors


def test_a_count_names_the_components():
    with pdev.ParallelDevice(3) as dev:
        assert dev.components == ("CPU:0", "CPU:1", "CPU:2")
        assert len(dev) == 3
        assert repr(dev) == "ParallelDevice(['CPU:0', 'CPU:1', 'CPU:2'])"


def test_names_take_any_case_and_may_repeat():
    with pdev.ParallelDevice(["cpu:7", "/JOB:Worker/Task:1/Device:cpu:0", "/device:CPU:7"]) as dev:
        assert dev.components == ("CPU:7", "/job:worker/task:1/device:CPU:0", "CPU:7")
        assert int(pdev.collectives.all_reduce(dev.device_ids)) == 3


@pytest.mark.parametrize("backend", ["threads", "ray"])
@pytest.mark.parametrize(
    ("components", "cause"),
    [
        (0, "at least 1"),
        (-2, "at least 1"),
        ([], "at least 1"),
        (10**9, "at most 16384"),
        (range(10**9), "at most 16384"),
        (True, "count or a list"),
        (2.0, "count or a list"),
        ("CPU:0", "count or a list"),
        (["CPU"], "Malformed device name 'CPU'"),
        (["CPU:-1"], "Malformed"),
        (["CPU:0\n"], "Malformed"),
        (["/job:worker/task:x/device:CPU:0"], "Malformed"),
        ([0, 1], "Malformed"),
        (["TPU:0"], "TPU:0"),
    ],
)
def test_bad_components_are_refused(backend, components, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        pdev.ParallelDevice(components, backend=backend)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "mpi"}, "Unknown backend 'mpi'"),
        ({"mesh": {"data": 3}}, "3 places"),
        ({"mesh": {"a": -2, "b": -2}}, "at least 1"),
        ({"mesh": (2, 2)}, "axis names"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        pdev.ParallelDevice(4, **options)


@pytest.mark.parametrize(
    "options",
    [{"placement": "tight"}, {"resources": {"CPU": -1}}, {"startup_timeout": "1"}, {"address": 1}],
)
def test_bad_ray_options_are_refused(options):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))):
        pdev.Ray(**options)


def test_errors_have_grpc_codes_and_standard_bases():
    assert errors.CollectiveMismatchError("").code == "INVALID_ARGUMENT"
    assert errors.DeadlockError("").code == "FAILED_PRECONDITION"
    assert issubclass(errors.InvalidArgumentError, ValueError)
    assert issubclass(errors.DeadlineExceededError, TimeoutError)
    assert issubclass(errors.ResourceExhaustedError, MemoryError)
    assert issubclass(errors.UnimplementedError, NotImplementedError)


@pytest.mark.slow
def test_ray_is_not_imported_until_it_is_used(tmp_path):
    program = """
        import sys
        import parallel_device as pdev

        pdev.Ray()
        with pdev.ParallelDevice(2) as dev:
            dev.run(pdev.collectives.barrier)
        print("ray" in sys.modules)
    """
    assert finish(start_python(tmp_path, program)) == "False\n"

import functools
import itertools
import os
import sys
import threading
import warnings

import numpy as np
import pytest
import threadpoolctl
from helpers import assert_usable, in_thread, lists, make_device, notes

import parallel_device as pdev
from parallel_device import collectives, errors

pytestmark = pytest.mark.every_backend

SCALE = 2


def scaled(x):
    return x * SCALE


def test_run_returns_a_nest_of_tensors(dev):
    result = dev.run(
        lambda x, k: {"y": x["a"] * k, "n": (pdev.size(), None)}, {"a": dev.device_ids}, 3
    )
    assert dev.unpack(result) == [{"y": 0, "n": (2, None)}, {"y": 3, "n": (2, None)}]
    assert dev.run(lambda: None) is None


def test_a_captured_tensor_acts_as_the_ranks_array(dev):
    tensor = dev.pack([np.ones(2), np.ones(3)])

    def step():
        assert not tensor.flags.writeable
        return tensor, tensor.shape[0], len(tensor), float(np.sum(tensor + tensor[0]))

    same, *rest = dev.run(step)
    assert lists(dev, same) == lists(dev, tensor)
    assert dev.unpack(rest) == [[2, 2, 4], [3, 3, 6]]


def test_captured_values_that_changed_are_seen(dev, monkeypatch):
    factor, host = 1, np.ones(100_000)

    def step():
        return factor * host[0]

    assert float(dev.run(step)) == 1
    factor, host[0] = 2, 5
    assert float(dev.run(step)) == 10

    assert int(dev.run(scaled, 1)) == 2
    monkeypatch.setitem(globals(), "SCALE", 7)
    assert int(dev.run(scaled, 1)) == int(dev.run(functools.partial(scaled, 1))) == 7


def test_inputs_are_read_only(dev):
    for argument in [dev.replicate(np.ones(2)), np.ones(2)]:
        with pytest.raises(ValueError, match="read-only"):
            dev.run(lambda x: x.fill(0), argument)
    with pytest.raises(ValueError, match="WRITEABLE"):
        dev.run(lambda x: x.setflags(write=True), dev.replicate(np.ones(2)) + 1)


def test_ufunc_at_writes_to_no_input(dev):
    host = np.ones(3)
    tensor, variable = dev.replicate(host), pdev.Variable(host, device=dev)
    for step in [
        lambda x, host: np.add.at(x, [0, 0], 1),
        lambda x, host: np.negative.at(host[1:], 0),
        lambda x, host: np.maximum.at(variable.read().reshape(1, 3), (0, 1), 5),
        lambda x, host: np.multiply.at(np.asarray(tensor), slice(None), 2),
    ]:
        with pytest.raises(ValueError, match="read-only"):
            dev.run(step, tensor, host)
    assert [host.tolist()] * 2 == lists(dev, tensor) == lists(dev, variable) == [[1, 1, 1]] * 2

    def count(x):
        np.add.at(x := x.copy(), [0, 0], 1)
        return x

    assert dev.run(count, tensor).tolist() == [3, 1, 1]


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda: (1, 2) if pdev.rank() else 1, "same structure"),
        (lambda: 1 if pdev.rank() else None, "same structure"),
        (lambda: 1.0 if pdev.rank() else 1, "same dtype"),
        (lambda: {1, 2}, "type set"),
        ("add", "needs a function"),
    ],
)
def test_bad_functions_and_results_are_refused(dev, fn, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        dev.run(fn)
    assert_usable(dev)


def test_a_generator_argument_is_refused(dev):
    with pytest.raises(
        errors.InvalidArgumentError, match=r"default_rng\(\[seed, pdev.rank\(\)\]\)"
    ):
        dev.run(lambda nest: 0, {"rng": np.random.default_rng(0)})


def test_a_device_cannot_be_called_from_its_own_step(dev):
    tensor = dev.device_ids
    assert int(dev.run(lambda: len(dev))) == 2
    for misuse in [lambda: dev.run(int), lambda: dev.unpack(tensor), lambda: dev.close()]:
        with pytest.raises(errors.FailedPreconditionError, match="inside its own step"):
            dev.run(misuse)
    assert_usable(dev)


def test_nor_through_another_device():
    with pdev.ParallelDevice(1) as outer, pdev.ParallelDevice(1) as inner:
        with pytest.raises(errors.FailedPreconditionError, match="inside its own step"):
            outer.run(lambda: inner.run(lambda: outer.run(int)))
        assert_usable(outer)


@pytest.mark.parametrize("fn", [pdev.rank, pdev.size, pdev.check_cancelled, collectives.barrier])
def test_step_functions_need_a_step(fn):
    with pytest.raises(errors.FailedPreconditionError, match="only inside a step"):
        fn()


def test_user_functions_run_on_daemon_threads(dev):
    assert dev.run(lambda: threading.current_thread().daemon)


def test_execute_takes_names_and_callables(dev):
    x = dev.pack([np.array([3.0, 4.0]), np.array([6.0, 8.0])])
    assert [lists(dev, t) for t in dev.execute("linalg.norm", [x])] == [[5, 10]]
    assert [t.shape for t in dev.execute("sum", [x], {"keepdims": True})] == [(1,)]
    assert [lists(dev, t) for t in dev.execute(divmod, [x[0], 2])] == [[1, 3], [1, 0]]
    assert dev.execute("concatenate", [[x, x]])[0].shape == (4,)
    assert dev.execute(lambda: None, []) == []
    with pytest.raises(errors.InvalidArgumentError, match="2 outputs"):
        dev.execute("divmod", [x, x], expected_max_outputs=1)
    with pytest.raises(errors.InvalidArgumentError, match="inputs must be a list"):
        dev.execute("sum", x)
    with pytest.raises(errors.NotFoundError, match=r"'MatMul'.*Did you mean 'matmul'"):
        dev.execute("MatMul", [x, x])
    with pytest.raises(errors.NotFoundError, match="'pi'"):
        dev.execute("pi", [])


def test_registered_functions(dev):
    offset = dev.device_ids + 10
    dev.register_function("double", lambda x, k=2: k * x + offset)
    with pytest.raises(errors.AlreadyExistsError, match="'double'"):
        dev.register_function("double", abs)
    assert lists(dev, dev.execute("double", [1])[0]) == [12, 13]
    assert lists(dev, dev.execute("double", [1], {"k": 3})[0]) == [13, 14]
    dev.remove_function("double")
    dev.register_function("double", lambda x: -x)
    assert int(dev.execute("double", [1])[0]) == -1
    dev.remove_function("double")
    with pytest.raises(errors.NotFoundError, match="'double'"):
        dev.remove_function("double")


def test_two_devices_overlap(dev, other, signal):
    first_running, second_running = signal(), signal()

    def meet(mine, theirs):
        mine.set()
        theirs.wait()
        return pdev.rank()

    dev.start_execute(meet, [first_running, second_running])
    other.start_execute(meet, [second_running, first_running])
    assert lists(dev, dev.join()[0]) == lists(other, other.join([()])[0]) == [0, 1]


def test_until_join_the_thread_can_take_no_other_step(dev, signal):
    go, tensor = signal(), dev.device_ids
    dev.start_execute(go.wait, [])
    for step in [lambda: tensor + 1, lambda: dev.run(int), lambda: dev.start_execute(int, [])]:
        with pytest.raises(errors.FailedPreconditionError, match="must join"):
            step()
    go.set()
    dev.join()
    assert lists(dev, tensor + 1) == [1, 2]
    with pytest.raises(errors.FailedPreconditionError, match="no start_execute"):
        dev.join()


def test_a_started_step_sees_host_arrays_as_they_were(dev, signal):
    go, host = signal(), np.zeros(100_000)
    dev.start_execute(lambda x: go.wait() or x.sum(), [host])
    host += 1
    go.set()
    assert float(dev.join()[0]) == 0


def test_a_step_that_is_never_joined_does_not_block_other_threads(backend):
    with make_device(backend, 2) as dev:  # On a shared one, all later work would take steps.
        in_thread(dev.start_execute, "add", [1, 2]).result()
        assert_usable(dev)


def test_join_checks_shapes(dev):
    x = dev.pack([np.ones((2, 4)), np.ones((3, 4))])
    dev.start_execute("negative", [x])
    assert dev.join([(None, 4)])[0].shape == (None, 4)
    for shapes in [[(2, 4)], [(None,)], []]:
        dev.start_execute("negative", [x])
        with pytest.raises(errors.InvalidArgumentError, match="shape"):
            dev.join(shapes)


def test_join_says_when_it_is_too_late_to_drop_the_writes(dev, signal):
    count, began = pdev.Variable(0, device=dev), signal()
    dev.start_execute(lambda: began.set() or count.assign_add(1), [])
    began.wait()
    in_thread(assert_usable, dev).result(60)
    with pytest.raises(errors.InvalidArgumentError, match="its writes stand"):
        dev.join([(7,)])
    assert int(count) == 1


def test_driver_threads_take_turns(dev):
    count = pdev.Variable(0, device=dev)

    def work():
        for _ in range(20):
            dev.run(lambda: count.assign(collectives.all_reduce(count.read(), "max") + 1))
            dev.start_execute(lambda: count.assign_add(1), [])
            dev.join()

    for outcome in [in_thread(work) for _ in range(4)]:
        outcome.result()
    assert int(count) == 160


def test_errstate_holds_on_the_devices(dev):
    x = dev.pack([1.0, -1.0])
    for op in [np.sqrt, lambda x: dev.run(np.sqrt, x)]:
        with np.errstate(invalid="raise"), pytest.raises(FloatingPointError) as caught:
            op(x)
        assert "rank 1" in notes(caught.value)
        with np.errstate(invalid="ignore"), warnings.catch_warnings(action="error"):
            assert np.isnan(dev.unpack(op(x))[1])


def test_print_and_warnings_reach_the_user(dev, capsys):
    def chatter():
        sys.stdout.write("same line\n")
        print(f"to stderr {pdev.rank()}", end="", file=sys.stderr)
        warnings.warn("careful", DeprecationWarning, stacklevel=1)

    with pytest.warns(DeprecationWarning, match="careful"):
        dev.run(chatter)
    out, err = capsys.readouterr()
    assert out == "same line\n" * 2
    assert "to stderr 0" in err and "to stderr 1" in err


def test_a_warning_that_is_an_error_fails_the_step(dev):
    count = pdev.Variable(0, device=dev)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning) as caught:
        dev.run(lambda x: count.assign_add(1) or 1 / x, dev.pack([1.0, 0.0]))
    assert "rank 1" in notes(caught.value)
    assert int(count) == 0


def blas_threads():
    return max(i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas")


def test_blas_threads_are_shared_out(devices, backend):
    before, cores = blas_threads(), len(os.sched_getaffinity(0))
    available = before if backend == "threads" else cores
    assert int(devices(backend, 2).run(blas_threads)) == max(1, available // 2)
    assert int(devices(backend, 1).run(blas_threads)) == available
    assert blas_threads() == before


def test_exiting_on_some_ranks_is_a_failure(dev):
    with pytest.raises(SystemExit) as caught:
        dev.run(lambda: sys.exit() if pdev.rank() else collectives.barrier())
    assert "rank 1 called sys.exit()" in caught.value.code
    with pytest.raises(SystemExit) as caught:
        dev.run(lambda: sys.exit(3) if pdev.rank() else collectives.barrier())
    assert caught.value.code == 3


@pytest.mark.parametrize(
    "name",
    ["f2py.os.getpid", "f2py.main", "test", "ma.core.warnings.warn", "ctypeslib.load_library"],
)
def test_an_ops_name_reaches_only_numpys_public_functions(devices, name):
    dev = devices("threads", 2)
    with pytest.raises(errors.NotFoundError):
        dev.execute(name, [])
    assert dev.execute("lib.stride_tricks.sliding_window_view", [np.ones(3), 2])[0].shape == (2, 2)


def test_strings_may_differ_in_length(dev):
    names = ["ann", "beatrix"]
    packed, made = dev.pack(names), dev.run(lambda: names[pdev.rank()])
    dev.start_execute(lambda: names[pdev.rank()], [])
    for tensor in [packed, made, *dev.join(), dev.split(np.array(names))[0]]:
        assert [(str(x), x.dtype) for x in dev.unpack(tensor)] == [(n, "U7") for n in names]


@pytest.mark.parametrize(
    "absurd",
    [
        lambda dev: dev.pack(itertools.count()),
        lambda dev: dev.run(lambda: collectives.barrier(group=range(10**10))),
        lambda dev: dev.run(lambda: collectives.barrier(group=itertools.repeat(0))),
        lambda dev: dev.run(lambda: collectives.all_to_all(np.ones(2), counts=range(10**10))),
        lambda dev: collectives.permute(dev.device_ids, zip(*[itertools.count()] * 2, strict=True)),
    ],
)
def test_endless_arguments_are_refused(devices, absurd):
    with pytest.raises(errors.InvalidArgumentError):
        absurd(devices("threads", 2))


def test_many_ranks_may_wait_for_each_other_in_ways_of_their_own():
    meeting = threading.Barrier(100)
    with pdev.ParallelDevice(100) as dev:
        assert int(dev.run(lambda: collectives.all_reduce(meeting.wait(60)))) == sum(range(100))

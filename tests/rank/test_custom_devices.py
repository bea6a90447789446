import threading

import numpy as np
import pytest
from helpers import assert_usable, lists, notes

import parallel_device as pdev
from parallel_device import collectives, errors

pytestmark = pytest.mark.every_backend


class Text(pdev.LoggingDevice):
    """Its values are not arrays, and it misbehaves on a few ops."""

    def copy_to_device(self, array):
        return {"hex": array.tobytes().hex(), "shape": array.shape, "dtype": array.dtype}

    def copy_from_device(self, value):
        return np.frombuffer(bytes.fromhex(value["hex"]), value["dtype"]).reshape(value["shape"])

    def execute(self, op):
        match op.name:
            case "positive":
                return [{**op.inputs[0], "hex": "00" * (len(op.inputs[0]["hex"]) // 2)}]
            case "sin":
                raise OSError("the accelerator is on fire")
            case "cos":
                return op.run() * 2
            case "tan":
                return []
            case "exp":
                return op.run()[0]
        return super().execute(op)

    def close(self):
        print("closed")


@pytest.fixture(scope="module")
def text_and_dev(real_backend):
    text = Text()
    with pdev.ParallelDevice(["CPU:0", text], backend=real_backend) as dev:
        yield text, dev


@pytest.fixture
def dev(text_and_dev):
    return text_and_dev[1]


@pytest.fixture
def ops(text_and_dev):
    text_and_dev[0].ops.clear()
    return text_and_dev[0].ops


def test_every_op_goes_through_it(dev, ops):
    def twice(x):
        return {"sum": collectives.all_reduce(x) * 2, "none": None}

    x = dev.pack([np.ones(2), np.full(2, 2.0)])
    y = (np.concatenate([x * 3, np.ones(1)]) - 1).sum()
    assert (y.shape, y.dtype, lists(dev, y)) == ((), np.float64, [4, 10])
    assert float(collectives.all_reduce(y)) == 14
    assert float(dev.run(twice, y)["sum"]) == 28
    assert lists(dev, divmod(y, 3)[1]) == [1, 1]
    assert ops == ["multiply", "concatenate", "subtract", "sum", "all_reduce", "twice", "divmod"]
    assert dev.components == ("CPU:0", "Text:1")
    assert "Text:1: 10." in repr(y)


def test_it_may_compute_an_op_itself(dev):
    zeroed = +dev.replicate(np.ones(2))
    assert (zeroed.shape, lists(dev, zeroed)) == ((2,), [[1, 1], [0, 0]])


def test_captured_tensors_variables_and_checkpoints(dev, ops, tmp_path):
    ids, v = dev.device_ids, pdev.Variable(np.zeros(2), device=dev)
    v += 1
    assert ops[-1] == "assign_add_variable"
    dev.run(lambda: v.assign_add(np.sum(ids * ids.ndim + ids) * v.read()))
    pdev.variables.save(tmp_path / "saved", v)
    v.assign([0, 0])
    pdev.variables.restore(tmp_path / "saved", v)
    assert lists(dev, v) == [[1, 1], [2, 2]]
    assert ops[-1] == "read_variable"


@pytest.mark.parametrize(
    ("op", "kind", "cause"),
    [
        (np.sin, OSError, "on fire"),
        (
            np.cos,
            errors.InvalidArgumentError,
            "Text.execute returned 2 outputs for cos, which has 1",
        ),
        (np.tan, errors.InvalidArgumentError, "returned 0 outputs for tan"),
        (np.exp, errors.InvalidArgumentError, "returned dict for exp, not a list"),
    ],
)
def test_its_faults_are_reported_like_any_ranks(dev, op, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        op(dev.replicate(1.0))
    assert "rank 1 (Text:1)" in notes(caught.value)
    assert_usable(dev)


def test_it_outlives_its_worker(dev, ops):
    with pdev.testing.inject(dev, rank=1, kill=True), pytest.raises(errors.UnavailableError):
        dev.run(collectives.barrier)
    dev.recover()
    ops.clear()
    assert lists(dev, -dev.device_ids) == [0, -1]
    assert ops == ["negative"]


def test_it_is_closed_once_and_sees_queued_ops_once(real_backend, capsys):
    text = Text()
    with pdev.ParallelDevice([text], backend=real_backend, is_async=True) as dev:
        np.sin(dev.replicate(1.0) + 1 + 1) + 1
        with pytest.raises(OSError, match="on fire"):
            dev.async_wait()
    dev.close()
    assert text.ops == ["add", "add"]
    assert capsys.readouterr().out == "closed\n"


def test_it_cannot_change_a_tensor_through_a_buffer_that_it_reuses():
    class Scratch(pdev.CustomDevice):
        buffer = np.zeros(2)

        def execute(self, op):
            assert threading.current_thread().daemon
            self.buffer[:] = op.run()[0]
            return [self.buffer]

    with pdev.ParallelDevice([Scratch()]) as dev:
        one = dev.replicate(np.zeros(2)) + 1
        assert ((one + 1).tolist(), one.tolist()) == ([2, 2], [1, 1])


def test_a_class_in_place_of_an_instance_is_refused():
    with pytest.raises(errors.InvalidArgumentError, match="an instance of a CustomDevice"):
        pdev.ParallelDevice([pdev.LoggingDevice])


def test_strings_of_different_lengths_on_custom_and_nested_devices():
    with pdev.ParallelDevice(1) as inner:
        with pdev.ParallelDevice([pdev.LoggingDevice(), inner, "CPU:2"]) as dev:
            first, second, _ = dev.unpack(dev.pack(["a", inner.pack(["bb"]), "ccc"]))
        assert (first.dtype, second.dtype, second.item()) == ("U3", "U3", "bb")

"""What Python 3.14 evaluates lazily, or keeps in the context."""

import sys

import pytest
from helpers import finish, start_python

pytestmark = [
    pytest.mark.skipif(sys.version_info < (3, 14), reason="These came with Python 3.14."),
    pytest.mark.slow,
    pytest.mark.usefixtures("joining"),
]

ANNOTATED = """
    import dataclasses, threading, typing
    import parallel_device as pdev

    if typing.TYPE_CHECKING:
        from somewhere import Block

    UNPICKLABLE = threading.Lock()
    type Blocks = list[Block]

    @dataclasses.dataclass
    class Batch:
        x: Block
        rest: Batch | None = None

    class Plain:
        count: int

    def first[T: Block](blocks: Blocks, batch: T) -> T:
        return batch

    def step(x: Block, scale: float) -> Block:
        assert Plain.__annotations__ == {"count": int}
        assert step.__annotations__["x"] == "Block"
        return dataclasses.replace(first([], Batch(0)), x=x * scale).x

    with pdev.ParallelDevice(1, backend="ray") as dev:
        print(float(dev.unpack(dev.run(step, 2.0, 3.0))[0]))
"""

FILTERED = """
    import warnings
    import numpy as np
    import parallel_device as pdev

    def divide(dev):
        dev.unpack(dev.replicate(np.ones(100_000)) / 0)

    def warn(dev):
        dev.unpack(dev.run(lambda: warnings.warn("careful", RuntimeWarning) or 0))

    for is_async in False, True:
        # Threads that begin here must not keep these settings.
        with warnings.catch_warnings(action="ignore"), np.printoptions(precision=1):
            dev = pdev.ParallelDevice(1, backend=BACKEND, is_async=is_async)
            divide(dev)
        with dev:
            assert dev.unpack(dev.run(lambda: np.get_printoptions()["precision"])) == [8]
            for work in divide, warn:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    work(dev)
                print(len(caught))
            try:
                with warnings.catch_warnings(action="error"):
                    warn(dev)
            except RuntimeWarning:
                print("raised")
"""


@pytest.mark.parametrize("backend", ["ray"], indirect=True)
def test_annotations_may_name_what_only_a_type_checker_imports(backend, tmp_path):
    assert finish(start_python(tmp_path, ANNOTATED)) == "6.0\n"


@pytest.mark.parametrize("backend", ["threads", "ray"], indirect=True)
def test_a_step_obeys_filters_that_follow_the_callers_context(backend, tmp_path):
    flags = {"PYTHON_CONTEXT_AWARE_WARNINGS": "1", "PYTHON_THREAD_INHERIT_CONTEXT": "1"}
    program = start_python(tmp_path, FILTERED.replace("BACKEND", repr(backend)), **flags)
    assert finish(program).split() == ["1", "1", "raised"] * 2

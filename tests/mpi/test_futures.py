"""`mpi4py.futures` on the job's own ranks."""

import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from parallel_device import errors
from parallel_device import mpi as MPI
from parallel_device.mpi import futures
from parallel_device.mpi.futures._pool import ThreadPool

comm = MPI.COMM_WORLD


def count_workers():
    return futures.get_comm_workers().allreduce(1)


@pytest.mark.spmd(ranks=[1, 3])
def test_an_executor_maps_and_reports_errors():
    with futures.MPICommExecutor(root=comm.size - 1) as executor:
        assert (executor is None) == (comm.rank != comm.size - 1)
        if executor is not None:
            assert list(executor.map(pow, range(9), [2] * 9, chunksize=2))[-2:] == [49, 64]
            powers = executor.starmap(pow, [(2, n) for n in range(5)], unordered=True, buffersize=2)
            assert sorted(powers) == [1, 2, 4, 8, 16]
            count = executor.num_workers
            together = futures.collect(executor.submit(count_workers) for _ in range(count))
            assert futures.compose(together, sum).result() == count**2
            assert isinstance(executor.submit(int, "x").exception(), ValueError)
            last = executor.submit(abs, -1)
    if executor is not None:
        assert last.done()
        with pytest.raises(RuntimeError, match="shut down"):
            executor.submit(abs, 1)


class Unloadable:
    def __reduce__(self):
        return int, ("x",)


@pytest.mark.spmd(ranks=[2])
def test_what_cannot_travel_fails_only_its_own_task():
    with futures.MPICommExecutor() as executor:
        if executor is not None:
            calls = [(id, (n for n in ())), (id, Unloadable()), (memoryview, b""), (Unloadable,)]
            kinds = [type(executor.submit(*call).exception()) for call in calls]
            assert kinds == [TypeError, ValueError, TypeError, ValueError]
            assert executor.submit(abs, -1).result() == 1


def wait_for_the_master():
    return MPI.COMM_WORLD.recv(source=0)


@pytest.mark.spmd(ranks=[2])
def test_shutdown_cancels_what_has_not_begun():
    with futures.MPICommExecutor() as executor:
        if executor is not None:
            first, second = executor.bootup().submit(wait_for_the_master), executor.submit(int)
            executor.shutdown(wait=False, cancel_futures=True)
            comm.send("go", 1)
            assert first.result() == "go" and second.cancelled()


@pytest.mark.spmd(ranks=[2])
def test_a_failed_initializer_breaks_the_executor():
    with futures.MPICommExecutor(initializer=int, initargs=["x"]) as executor:
        if executor is not None:
            with pytest.raises(futures.BrokenExecutor, match="invalid literal"):
                executor.submit(abs, 1).result()


def test_a_task_that_can_never_finish_is_a_deadlock(dev):
    def job():
        with futures.MPICommExecutor() as executor:
            if executor is not None:
                executor.submit(wait_for_the_master).result()

    with pytest.raises(errors.DeadlockError, match=r"(?s)submit.* at test_futures.*rank 0 in recv"):
        dev.run(job)


def test_a_pool_executor_says_how_to_get_workers(dev):
    with pytest.raises(errors.UnimplementedError, match=r"-m mpi4py\.futures"):
        dev.run(lambda: futures.MPIPoolExecutor().submit(int))


def test_a_pool_has_multiprocessings_calls():
    failed = threading.Event()
    with ThreadPool(2) as pool:
        assert pool.map(abs, range(-20, 0)) == list(pool.imap(abs, range(20, 0, -1), 3))
        result = pool.starmap_async(int, [["1"], ["x"]], error_callback=lambda _: failed.set())
        assert failed.wait(30)
        with pytest.raises(ValueError, match="invalid literal"):
            result.get()


@pytest.mark.slow
@pytest.mark.every_backend
def test_the_command_shares_its_workers(tmp_path, real_backend):
    program = """
        import dataclasses, sys
        from mpi4py import futures, typing
        from mpi4py.util import dtlib, pkl5, pool
        try:
            import mpi4py.bench
        except ImportError as error:
            assert isinstance(error, NotImplementedError)

        @dataclasses.dataclass
        class Answer:
            value: int

        def begin(value):
            global offset
            offset = value

        def work(n):
            return Answer(n + offset)

        if __name__ == "__main__":
            with futures.MPIPoolExecutor(initializer=begin, initargs=[10]) as executor:
                assert list(executor.map(work, range(5))) == [Answer(n + 10) for n in range(5)]
            print(pool.Pool().map(abs, [-1]), sys.argv)
            futures.MPIPoolExecutor().submit(print, "not waited for")
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(program))
    words = f"mpiexec -n 3 --backend {real_backend} -m mpi4py.futures job.py x".split()
    command = [Path(sys.executable).with_name("parallel-device"), *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    wanted = ["[1] ['job.py', 'x']", "not waited for"]
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, wanted), done.stderr

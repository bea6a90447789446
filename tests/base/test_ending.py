"""Failing the exit status changes only a status that would have meant success."""

import pytest
from helpers import start_python


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 1), ("sys.exit(0)", 1), ("sys.exit(256)", 1), ("raise SystemExit(3)", 3)],
)
def test_a_programs_own_failure_keeps_its_status(tmp_path, ending, status):
    program = f"""
        import sys
        from parallel_device._base import ending

        ending.after_exit_handlers(ending.fail_exit_status)
        print("buffered", end="")
        {ending}
    """
    process = start_python(tmp_path, program)
    assert process.communicate(timeout=100) == ("buffered", "")
    assert process.returncode == status

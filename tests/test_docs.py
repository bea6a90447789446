"""The examples in the docs run, and the README's runs from an installed wheel."""

import os
import re
import shutil
import sys
import zipfile
from unittest import mock

import list_rules
import numpy
import pytest
import write_reference
from helpers import ROOT, finish, run_command, start_python
from run_examples import EXAMPLE, PAGES, with_output


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def needs_ray(page):
    return "Ray" in examples(page) or '"ray"' in examples(page)


@pytest.mark.parametrize(
    ("page", "backend"),
    [pytest.param(page, "ray" if needs_ray(page) else "threads", id=page.name) for page in PAGES],
    indirect=["backend"],
)
def test_the_examples_print_what_the_page_shows(page, backend):
    """If a change is intended, run scripts/run_examples.py."""
    assert "print(" in examples(page)
    with mock.patch.dict(os.environ):
        assert with_output(page.read_text()) == page.read_text()


def test_the_reference_is_current():
    """If not, run scripts/write_reference.py."""
    assert write_reference.PAGE.read_text() == write_reference.reference()


@pytest.mark.slow
def test_importing_loads_no_optional_library(tmp_path):
    loaded = finish(
        start_python(tmp_path, "import sys, parallel_device.numpy\nprint(*sys.modules)")
    )
    heavy = {
        "autograd",
        "cupy",
        "fsspec",
        "llvmlite",
        "matplotlib",
        "numba",
        "pytest",
        "ray",
        "s3fs",
        "scipy",
    }
    assert "numpy" in loaded.split() and heavy.isdisjoint(loaded.split())


def test_the_table_of_functions_that_gather_is_current():
    """If not, run scripts/list_rules.py."""
    written = list_rules.TABLE.search(list_rules.PAGE.read_text())[0]
    if numpy.__version__.startswith(list_rules.NUMPY):  # A later one has other functions.
        assert written == list_rules.table()
    assert "`poly`" in written and "`sort`" not in written


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name} links to {file}"
            assert not heading or heading in anchors_of(target), f"{page.name} links to #{heading}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_readme_runs_from_a_wheel_beside_a_users_own_modules(tmp_path):
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "project"
    leftovers = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    # This builds an sdist, and the wheel from that.
    strict = os.environ | {"PYTHONWARNINGS": "error::UserWarning"}
    run_command(sys.executable, "-m", "build", "--no-isolation", cwd=source, env=strict)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert {name for name in os.listdir(site) if "dist-info" not in name} == {"parallel_device"}
    assert (site / "parallel_device" / "py.typed").exists()
    for path in (ROOT / "parallel_device").rglob("*.py"):
        assert (site / path.relative_to(ROOT)).exists()

    project.mkdir()
    for name in ["variables", "collectives"]:
        (project / f"{name}.py").write_text("MINE = True")
    checks = (
        f"import variables\nassert variables.MINE\nassert {str(site)!r} in pdev.variables.__file__"
    )
    (_, plain, first), (_, explicit, second) = EXAMPLE.findall((ROOT / "README.md").read_text())
    (project / "heat.py").write_text(plain)
    command = "from parallel_device._cli import main\nmain(['run', 'heat.py'])"
    for program, shown in (command, first), (explicit + checks, second):
        out = finish(start_python(project, program, PYTHONPATH=str(site), RAY_ADDRESS=""))
        assert f"```text\n{out}```\n" == shown

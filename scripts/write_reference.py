"""Rewrites docs/reference.md from the docstrings and the command line's own help."""

import argparse
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import parallel_device as pdev
import parallel_device.numpy
from parallel_device import _plugin, mpi
from parallel_device._cli.options import make_parser
from parallel_device._driver.local import Local
from parallel_device._profiling.report import Report
from parallel_device._rank.custom import DeviceOp
from parallel_device.testing._inject import Injection
from parallel_device.testing._sweep import SweptFault

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = [
    pdev,
    pdev.collectives,
    pdev.collectives.objects,
    pdev.variables,
    pdev.testing,
    pdev.errors,
]
RETURNED = [Local, Report, Injection, SweptFault, DeviceOp]
NEVER_CALLED = [pdev.ParallelTensor, pdev.ShardedArray, pdev.collectives.Request]
CONSTANTS = {"ANY": "As a `source` or a `tag`, it matches every message."}
OPENING = """# Reference

<!-- scripts/write_reference.py writes this page. -->
Every public name and flag. Tensors, variables and sharded arrays also have NumPy's operators and
methods, which are not listed."""


def prose(thing: object) -> str:
    """A docstring's indented entries become a list."""
    text = inspect.cleandoc(
        vars(thing).get("__doc__") or "" if inspect.isclass(thing) else thing.__doc__ or ""
    )
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    return re.sub(r"^    (\w[\w, ]*): ", r"- `\1`: ", text, flags=re.MULTILINE).replace(
        "\n" + " " * 8, "\n  "
    )


def call(name: str, fn: object) -> str:
    given = [p for p in inspect.signature(fn).parameters.values() if p.name != "self"]
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in given])
    return name + re.sub(r"<class '([\w.]+)'>", r"\1", str(bare))


def entry(name: str, thing: object, is_made_by_users: bool = True) -> str:
    """An item of a list, with a class's members in a list within it."""
    if name in CONSTANTS:
        return item(name, CONSTANTS[name])
    if not inspect.isclass(thing):
        return item(call(name, thing), prose(thing))
    if issubclass(thing, BaseException):
        return item(f"{name}({', '.join(base.__name__ for base in thing.__bases__)})", prose(thing))
    label = call(name, thing) if is_made_by_users and thing not in NEVER_CALLED else name
    inner = [] if issubclass(thing, tuple) else members(thing)
    return item(label, "\n".join([prose(thing), *inner]))


def item(label: str, about: str) -> str:
    lines = filter(None, about.splitlines())
    return f"- `{label}`" + (about and ": " + "\n  ".join(lines))


def members(cls: type, only: list[str] | None = None) -> list[str]:
    """Those that have nothing to say share one item."""
    items, bare = [], []
    for name in only or [name for name in vars(cls) if not name.startswith("_")]:
        member = getattr(cls, name)
        if isinstance(member, property) or inspect.isroutine(member):
            label = name if isinstance(member, property) else call(name, member)
            if about := prose(member):
                items.append(item(label, about))
            else:
                bare.append(label)
    return [*items, item("`, `".join(bare), "")] if bare else items


def flags(actions: list[argparse.Action]) -> str:
    items = []
    for action in actions:
        if action.dest != "help":
            value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
            value = "" if action.nargs == 0 else value
            about = action.help % vars(action)
            words = f"{', '.join(action.option_strings)} {value}".strip()
            items.append(item(words, f"{about[0].upper()}{about[1:]}."))
    return "\n".join(items)


def parts() -> Iterator[str]:
    yield OPENING
    for module in MODULES:
        yield from (f"## `{module.__name__}`", prose(module))
        named = {name: getattr(module, name) for name in module.__all__}
        yield "\n".join(
            entry(name, thing)
            for name, thing in named.items()
            if not inspect.ismodule(thing) and (module is pdev or name != "Variable")
        )
    yield "## What calls return"
    yield "\n".join(entry(cls.__name__, cls, is_made_by_users=False) for cls in RETURNED)
    yield from ("## `parallel_device.numpy`", prose(pdev.numpy))
    extras = sorted({*dir(pdev.numpy.ndarray)} - {*dir(pdev.numpy._numpy.ndarray)})
    yield "\n".join(members(pdev.numpy.ndarray, ["device", *(n for n in extras if n[0] != "_")]))
    yield from ("## `parallel_device.mpi`", prose(mpi))
    [commands] = make_parser()._subparsers._group_actions
    for name, parser in commands.choices.items():
        yield from (f"## `parallel-device {name}`", parser.description, flags(parser._actions))
    options = argparse.ArgumentParser()
    group = SimpleNamespace(addoption=options.add_argument)
    _plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *names: group))
    yield from ("## The pytest plugin", f"`@pytest.mark.{_plugin.MARKER}`: {_plugin.ABOUT_MARKER}.")
    yield from (
        f"The fixture `parallel_device`: {prose(_plugin.parallel_device)}",
        flags(options._actions),
    )


def reference() -> str:
    return "\n\n".join(filter(None, parts())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())

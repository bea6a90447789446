"""The warning for a lost `+=` goes by reference counts, which differ between Pythons."""

import types
import warnings

import numpy as np
import pytest

import parallel_device as pdev


def subtract_one(weights):
    weights -= 1
    return weights


def pass_on(weights):
    return subtract_one(weights)


UPDATES = ["x += 1", "x += x", "x += x[0] * flag", "x += 1 if flag else 2", "x += flag and x"]
ALIASES = ["y = x", "y = [x]", "box.y = x", "y = x[1:]"]


def warns(dev, *lines):
    """Whether these lines warn, in a function and at the top level."""
    answers = set()
    body = ["flag = 1", "x = make()", *lines]
    for source in "\n    ".join(["def f():", *body]) + "\nf()", "\n".join(body):
        names = {"make": lambda: pdev.shard(np.ones(2), dev), "box": types.SimpleNamespace()}
        with warnings.catch_warnings(record=True, action="always") as caught:
            exec(source, globals() | names)
        answers.add(any("other references" in str(each.message) for each in caught))
    [answer] = answers
    return answer


@pytest.mark.parametrize("update", UPDATES)
def test_only_an_update_that_another_name_would_miss_warns(dev, update):
    assert not warns(dev, update)
    assert all(warns(dev, alias, update) for alias in ALIASES)


def test_an_argument_is_also_the_callers(dev):
    assert warns(dev, "subtract_one(x)")
    assert warns(dev, "pass_on(x)")
    assert warns(dev, "box.y = make()", "subtract_one(box.y)")
    assert not warns(dev, "subtract_one(x + 1)")


def test_an_item_or_attribute_is_no_alias_of_itself(dev):
    assert not warns(dev, "y = [make()]", "y[0] += 1", "box.y = make()", "box.y *= x")
    assert warns(dev, "box.y = x", "box.y += 1")

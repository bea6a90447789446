"""Parameters of sorting, searching, reductions and statistics."""

import math

import numpy as np

from draws import Draw, Operand, choice, each, named

METHODS = ["inverted_cdf", "averaged_inverted_cdf", "interpolated_inverted_cdf", "hazen", "weibull"]
METHODS += ["closest_observation", "median_unbiased", "normal_unbiased"]
METHODS += ["linear", "lower", "higher", "midpoint", "nearest"]


def distinct(draw):
    """Only a stable sort has one right answer for equal keys."""
    values = draw.rng.permutation(math.prod(draw.shape)).reshape(draw.shape)
    return Operand(values.astype(draw.pick("int8", "int64", "float32", "complex128")), "sharded")


def every_place(draw):
    """A partition has one right answer only if it is at every place."""
    places = Operand(np.arange(draw.shape[-1]), draw.pick("host", "sharded", "list"))
    return draw.pick(*[places] * 5, 9, -9, 0.5, [[0]])


def vector(draw, dtype=None):
    return draw.array(draw.shape[:1], dtype)


def ascending(draw):
    drawn = draw.array(draw.pick(*[draw.shape[:1]] * 9, (2, 2)))
    return Operand(np.sort(drawn.array), drawn.form)


def edges(draw):
    drawn = np.cumsum(draw.rng.integers(1, 3, draw.shape[0])) - 1.0
    return Operand(drawn[:: draw.pick(1, 1, -1)], draw.pick("sharded", "host", "list"))


def sorter(draw):
    return draw.pick(None, Operand(np.arange(draw.shape[0]), draw.pick("sharded", "list")), [0.5])


def floats(draw):
    """NumPy gives the distinct values of other dtypes in any order."""
    return draw.array(dtype=draw.pick("float32", "float64"), form="sharded")


def observations(draw):
    return draw.array(draw.shape[:2], draw.pick("int8", "float32", "float64", "complex128"))


def weights(draw):
    return draw.array((draw.pick(*draw.shape[:2]),), draw.pick("int64", "float64"), low=1)


PARAMETERS = {
    **each("argsort argpartition partition", "a", distinct),
    **each("argpartition partition", "kth", every_place),
    **each("argpartition partition", "axis", choice(-1, -1, -1, 5)),
    "lexsort.keys": lambda draw: draw.pick(draw.first(), (draw.array(), draw.first())),
    **each("quantile nanquantile percentile nanpercentile", "method", choice(*METHODS, "x")),
    **each("unique", "return_index return_inverse return_counts", Draw.flag),
    "unique.sorted": choice(True),
    "unique_values.x": floats,
    # NumPy numbers its NaNs in any order.
    "unique_inverse.x": lambda draw: draw.array(dtype=draw.pick("int8", "bool"), form="sharded"),
    **each("union1d intersect1d setdiff1d setxor1d", "ar2", Draw.value),
    **each("intersect1d setdiff1d setxor1d isin", "assume_unique", choice(False)),
    **named("intersect1d.return_indices isin.invert digitize.right", Draw.flag),
    "isin.test_elements": Draw.value,
    "isin.kind": choice(None, "sort", "table", "x"),
    "searchsorted.a": ascending,
    "searchsorted.v": Draw.value,
    "searchsorted.side": choice("left", "right", "right", "x"),
    "searchsorted.sorter": sorter,
    **named("digitize.bins interp.xp", edges),
    "interp.fp": vector,
    **each("interp", "left right period", choice(None, 0, 2.5)),
    **each("cov corrcoef", "m x y", observations),
    **each("cov corrcoef", "rowvar bias", Draw.flag),
    **each("cov", "fweights aweights", weights),
    **each("histogram2d", "x y weights", lambda draw: vector(draw, draw.pick("int8", "float64"))),
    "histogram2d.bins": choice(3, (2, 4), [0, 1, 5], ([0, 2], 3), 0),
    "histogram2d.range": choice(None, [(0, 2), (1, 3)], [None, (0, 1)], [(2, 0), (0, 1)]),
}

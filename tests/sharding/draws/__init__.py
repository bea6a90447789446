"""Random arguments for NumPy's functions. The files here say how to draw particular ones."""

import numpy as np

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int64",
    "float16",
    "float32",
    "float64",
    "float64",
    "complex128",
]


class ArrayLike:
    """It has no `ndim` or `shape`, so only NumPy's protocol shows that it is no scalar."""

    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return np.array(self._array, dtype)


class Operand:
    """An array that we get sharded, or in one of the forms in which NumPy gets it."""

    def __init__(self, array, form):
        self.array, self.form = array, form

    def given(self, shard=None):
        if self.form == "sharded":
            return self.array if shard is None else shard(self.array)
        forms = {"host": np.array, "list": np.ndarray.tolist, "like": ArrayLike}
        return forms[self.form if self.array.size else "host"](self.array)

    def __repr__(self):
        return f"{self.form} {self.array!r}"


class Draw:
    """Makes the arguments of one call. They mostly fit its first array, and sometimes do not."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        lengths = self.rng.choice([0, 1, 2, 3, 4, 5], self.pick(1, 2, 2, 3), p=[0.05] + [0.19] * 5)
        self.shape = tuple(lengths.tolist())

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def array(self, shape=None, dtype=None, form=None, low=0):
        shape = self.shape if shape is None else shape
        array = np.array(self.rng.integers(low, 4, shape)).astype(dtype or self.pick(*DTYPES))
        if array.dtype.kind == "f" and self.rng.random() < 0.2:
            array[self.rng.random(shape) < 0.2] = np.nan
        return Operand(array, form or self.pick("sharded", "sharded", "host", "list", "like"))

    def first(self):
        return self.array(form=self.pick(*["sharded"] * 7, "host"))

    def some_shape(self):
        squashed = tuple(self.pick(n, n, 1) for n in self.shape)
        one = (self.pick(*self.shape),)
        return self.pick(*[self.shape] * 3, squashed, self.shape[1:], one, self.shape[::-1], ())

    def other(self, dtype=None, low=0):
        return self.array(self.some_shape(), dtype, low=low)

    def value(self):
        return self.pick(self.other(), self.other(), 2, 1.5)

    def axis(self):
        return int(self.rng.integers(-len(self.shape), len(self.shape) + (self.rng.random() < 0.1)))

    def axes(self):
        two = self.axis(), self.axis()
        return self.pick(*two, *two, None, two, two[:1], (), list(two), np.int64(two[0]), 0.0)

    def flag(self):
        return self.pick(True, False, 1, 0)

    def count(self):
        return self.pick(0, 1, 1, 2, 3, 7, -1)

    def dtype(self):
        return self.pick(None, *DTYPES)

    def new_shape(self):
        order = tuple(self.rng.permutation(self.shape).tolist())
        return self.pick(order, order, -1, (2, -1), (2, *self.shape), self.shape, (-1, -1))

    def arrays(self):
        return self.pick([self.first(), self.array()], (self.other(), self.first()), self.first())

    def indices(self):
        return self.pick(self.other("int64", -2), self.other("int64"), self.other(), 1, -1, 9)

    def subscripts(self):
        letters = "ijk"[: len(self.shape)]
        output = self.pick("", "->", "->i", f"->{letters[::-1]}", "->...", "->z")
        return [f"{letters},{self.pick(letters, letters[::-1], '...')}{output}", *self.pair()]

    def pair(self):
        return self.first(), self.other()

    def index(self):
        def item():
            bounds = self.pick(None, 1, -1, 9), self.pick(None, 2, -1), self.pick(None, 2, -1, 0)
            return self.pick(
                slice(*bounds), slice(None), self.indices(), self.other("bool"), None, ...
            )

        return self.pick(item(), (item(), item()))


def choice(*options):
    return lambda draw: draw.pick(*options)


def named(names, make):
    return dict.fromkeys(names.split(), make)


def each(functions, parameters, make):
    return {f"{f}.{p}": make for f in functions.split() for p in parameters.split()}

"""Random programs of views, writes and reads, each line of which runs on NumPy and on us."""

import copy
import warnings

import numpy
from expressions import random_spec

import parallel_device as pdev
import parallel_device.numpy as ours

DTYPES = ["float64"] * 4 + ["int64", "int64", "float32", "int8", "uint8", "bool", "complex128"]
UNARY = [
    "-{}",
    "abs({})",
    "{} ** 2",
    "np.sign({})",
    "({}).conjugate()",
    "np.sin({} * 1.0)",
    "~({} > 1)",
    "np.roll({}, 2, -1)",
    "np.roll({}, (-1, 3), (0, -1))",
]
BINARY = ["{} + {}", "{} - {}", "{} * {}", "np.maximum({}, {})", "{} < {}", "{} // ({} * 0 + 2)"]


class Program:
    """It looks at NumPy's side to write lines that mostly make sense."""

    def __init__(self, seed, mesh):
        self.rng, self.mesh, self.lines = numpy.random.default_rng(seed), mesh, []
        self.theirs = {"np": numpy, "host": numpy, "placed": lambda x, spec: x.copy()}
        self.ours = {"np": ours, "host": numpy, "placed": lambda x, spec: x.reshard(spec)}
        # In an assignment, NumPy misses some overlaps.
        self.theirs["apart"], self.ours["apart"] = copy.copy, lambda value: value
        self.theirs["P"] = self.ours["P"] = pdev.P
        self.names = []

    def run(self, length):
        with warnings.catch_warnings(action="ignore"):
            for _ in range(2):
                self.execute(self.creation(), new=True)
            for _ in range(length):
                self.pick(*[self.write] * 5, *[self.view] * 3, self.compute, self.read, self.drop)()
            for name in self.names:
                self.compare(name)

    def execute(self, line, new=False):
        name = f"x{len(self.lines)}"
        self.lines.append(line := f"{name} = {line}" if new else line)
        errors = []
        for scope in self.theirs, self.ours:
            try:
                exec(line, scope)
                errors.append(None)
            except (ValueError, TypeError, IndexError, OverflowError) as error:
                errors.append(error)
        assert (errors[0] is None) == (errors[1] is None), self.report(repr(errors))
        if new and errors[0] is None:
            if isinstance(self.theirs[name], numpy.ndarray) and self.theirs[name].size < 500:
                self.names.append(name)
            else:
                self.compare(name)

    def compare(self, name):
        got, wanted = numpy.asarray(self.ours[name]), numpy.asarray(self.theirs[name])
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), self.report(name)
        is_tame = wanted.dtype.kind in "fc" and (abs(wanted) < 1e4).all()
        same = numpy.allclose(got, wanted, 1e-3, 1e-2) if is_tame else True
        same &= wanted.dtype.kind in "fc" or numpy.array_equal(got, wanted)
        assert same, self.report(f"{name} is {got}, not {wanted}")

    def report(self, problem):
        return "\n".join([problem, *self.lines])

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def name(self):
        return self.pick(*self.names, *self.names[-2:])

    def shape(self, text):
        try:
            return numpy.shape(eval(text, self.theirs))
        except (ValueError, TypeError, IndexError):
            return ()

    def creation(self, shape=None):
        if shape is None:
            shape = tuple(self.pick(1, 2, 4, 5, 6, 7) for _ in range(self.pick(1, 2, 2, 2, 3)))
        count, dtype = int(numpy.prod(shape)), self.pick(*DTYPES)
        values = f"(np.arange({count}) * 7 % 5).reshape({shape}).astype('{dtype}')"
        spec = random_spec(self.rng, len(shape), self.mesh)
        if not shape:
            return self.pick("2", "1.5")
        return self.pick(
            values,
            f"placed({values}, {spec})",
            f"placed({values}, {spec})",
            f"np.asfortranarray({values})",
            f"np.ones({shape}, '{dtype}')",
        )

    def basic(self, shape):
        def item(length):
            bounds = self.pick("", "", 1, 2, -2), self.pick("", "", -1, -2, 3)
            span = "{}:{}".format(*bounds) + self.pick("", "", "", ":2", ":3")
            integer = self.rng.integers(-length, length + (self.rng.random() < 0.05) or 1)
            return self.pick(":", span, span, span, "::-1", "-2::-2", integer, f"None, {span}")

        items = [str(item(length)) for length in shape[: self.pick(1, 2, 3, 3)]]
        return ", ".join([*items, *self.pick([], [], ["..."])]) or "..."

    def advanced(self, name):
        shape = self.shape(name)
        if not shape or 0 in shape:
            return "..."
        picks = [self.rng.integers(-n, n, 3).tolist() for n in shape]
        first = self.pick(picks[0], f"np.array({picks[0]})")
        every = ", ".join(f"np.array({own})" for own in picks)
        return self.pick(f"{name}.real > 1", f"{first}", f"..., {picks[-1]}", every)

    def viewed(self, name):
        shape = self.shape(name)
        return self.pick(
            *[f"{name}[{self.basic(shape)}]"] * 5,
            f"{name}.T",
            f"{name}.reshape(-1)",
            f"{name}.reshape({self.pick(2, 3)}, -1)",
            f"{name}.reshape({shape[::-1]})",
            f"{name}.ravel()",
            f"np.flip({name})",
            f"{name}.{self.pick('real', 'imag')}",
            f"np.squeeze({name})",
            f"np.swapaxes({name}, 0, -1)",
            f"np.array_split({name}, 2)[1]",
        )

    def shaped(self, shape, depth=2):
        """An expression that broadcasts to `shape`, from shifted windows where it can."""
        if depth and self.rng.random() < 0.6:
            a, b = self.shaped(shape, depth - 1), self.shaped(shape, depth - 1)
            choices = self.pick(*UNARY).format(a), *[self.pick(*BINARY).format(a, b)] * 4
            return f"({self.pick(*choices, f'np.where({a} > 1, {b}, 3)', f'np.clip({a}, 1, 3)')})"
        name = self.name() + self.pick("", "", "", ".T")
        have, wanted = self.shape(name), shape[self.pick(0, 0, 0, 1) :]
        if len(have) < len(wanted) or 0 in have:
            return self.pick(self.creation(wanted), f"host.full({wanted}, 2)", "2", "0.5")
        items = [str(self.rng.integers(n)) for n in have[: len(have) - len(wanted)]]
        for length, needed in zip(have[len(items) :], wanted, strict=True):
            needed = needed if needed <= length else 1
            start = self.rng.integers(length - needed + 1)
            items.append(f"{start}:{start + needed}")
        return f"{name}[{', '.join([*items, '...'])}]"

    def view(self):
        self.execute(self.viewed(self.name()), new=True)

    def compute(self):
        name = self.name()
        value, axis = self.shaped(self.shape(name)), self.pick(0, -1, None)
        reduced = f"np.{self.pick('sum', 'max', 'min', 'any')}({value}, {axis}, keepdims=True)"
        product = f"({name} * 1.0) @ np.ones({self.shape(name)[-1:]})"
        picked = f"{name}[{self.advanced(name)}]"
        chosen = self.selection(name, f"{name}.real > 1")
        total = f"np.{self.pick('sum', 'mean')}({chosen})"
        choices = value, f"{name}.copy()", picked, reduced, product, chosen, total
        self.execute(self.pick(*choices, value, self.creation()), new=True)

    def read(self):
        name = self.name()
        self.compare(name) if self.rng.random() < 0.5 else self.execute(f"{name}.sum()", new=True)

    def drop(self):
        if len(self.names) > 2:
            self.names.remove(name := self.name())
            self.execute(f"del {name}")

    def selection(self, name, mask):
        other = f"np.broadcast_to({self.shaped(self.shape(name))}, {name}.shape)[{mask}]"
        own = f"{name}[{mask}]"
        return self.pick(own, self.pick(*UNARY).format(own), self.pick(*BINARY).format(own, other))

    def masked_writes(self, name):
        mask = f"{name}.real > 1"
        value = self.selection(name, self.pick(mask, mask, f"{name}.real >= 2"))
        value = value if self.theirs[name].dtype.kind not in "iu" else f"{name}[{mask}] * 2"
        return [f"{name}[{mask}] = {value}", f"{name}[{mask}] += {self.pick(1, value)}"]

    def write(self):
        name = self.name()
        index = self.pick(*[self.basic(self.shape(name))] * 3, self.advanced(name), "...")
        target, whole = f"{name}[{index}]", self.shaped(self.shape(name))
        # Casting an arbitrary float to an integer is not well defined.
        cast = "np.asarray({}).real.clip(0, 99)" if self.theirs[name].dtype.kind in "iu" else "{}"
        value = cast.format(self.shaped(self.shape(target)))
        update = f"{target} {self.pick('+', '-', '*')}= {value}"
        lines = [*[f"{target} = apart({value})"] * 4, update, update, f"{name} += {whole}"]
        lines += [f"np.add({name}, {whole}, out={name}, where={name}.real > 1)"]
        lines += self.masked_writes(name)
        if self.theirs[name].flags.writeable:  # NumPy's `at` does not look.
            lines += [f"np.add.at({name}, host.s_[{self.advanced(name)}], 1)"]
        self.execute(self.pick(*lines, self.pick(f"{name}.fill(1)", f"{name}.sort(0)")))

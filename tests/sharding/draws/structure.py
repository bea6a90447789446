"""Parameters of padding, diagonals, transforms and linear algebra."""

import numpy as np

from draws import Draw, Operand, choice, each, named

PAD_MODES = ["constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", "maximum", "mean"]


def matrices(draw, is_square=False):
    """Of full rank, since otherwise rounding decides what their factors are."""
    rows = draw.pick(1, 2, 3, 5, 9, 14)
    shape = *draw.pick((), (), (3,), (2, 1), (0,)), rows, rows if is_square else draw.pick(1, 2, 4)
    array = draw.rng.normal(size=shape) + draw.pick(0, 0, 1j) * draw.rng.normal(size=shape)
    array = draw.pick(array, array.real, array.real.astype("float32"), array.mT)
    draw.shape = array.shape
    return Operand(array, "sharded")


def squares(draw):
    return matrices(draw, is_square=draw.rng.random() < 0.9)


def positive_definite(draw):
    array = matrices(draw).array
    return Operand(
        array @ array.conj().mT + draw.pick(1, 1, -9) * np.eye(array.shape[-2]), "sharded"
    )


def right_hand_sides(draw):
    *stack, rows, _ = draw.shape
    return draw.array(draw.pick((rows,), (rows, 2), (*stack, rows, 3), (2,)), "float64")


def vector(draw):
    return draw.array(draw.pick(*[(draw.pick(1, 2, 3, 4, 9, 20),)] * 9, (), (0,), (2, 2)))


def vectors_of_three(draw):
    return draw.array(draw.pick((3,), (4, 3), (4, 3), (3, 3), (4, 2), (2, 1, 3)))


def positions(draw):
    some = slice(draw.pick(None, 1, -2), draw.pick(None, 2), draw.pick(None, 2, -1))
    mask = draw.array(draw.shape[:1], "bool", draw.pick("sharded", "host"))
    return draw.pick(0, 1, -1, 9, [1], [0, -1, 0], [], some, mask)


def pad_width(draw):
    each = draw.rng.integers(0, 12, (len(draw.shape), 2))
    return draw.pick(1, 0, (2, 7), each, each.tolist(), {0: 2, -1: (0, 1)}, -1, 1.0, [1, 2, 3])


def blocks(draw):
    row = [draw.first(), draw.array()]
    return draw.pick(row, [row, row], [[row]], [row, row[0]], [tuple(row)], [row[0], 1], row[0])


def chain(draw):
    shapes = draw.pick([(2, 5), (5, 3)], [(4,), (4, 2), (2, 5), (5,)], [(3, 3)] * 3, [(2, 3)] * 3)
    return [draw.array(shape, "float64") for shape in shapes]


def linalg(names, parameter, make):
    return {f"linalg.{name}.{parameter}": make for name in names.split()}


WINDOWS = "lib.stride_tricks.sliding_window_view"
PARAMETERS = {
    "vander.N": choice(None, 0, 1, 3, -1),
    "vander.increasing": Draw.flag,
    "real_if_close.tol": choice(100, 0.5),
    "trim_zeros.trim": choice("fb", "f", "B", "x"),
    "pad.pad_width": pad_width,
    "pad.mode": choice(*PAD_MODES, "x"),
    "tile.reps": choice(2, 0, 1, (2, 1), (3, 1, 1, 2), (), -1, 1.5),
    **each("convolve correlate", "a v", vector),
    **each("convolve correlate", "mode", choice("full", "same", "same", "valid", 1, "x")),
    **each("triu tril diag diagflat rot90", "k", choice(0, 1, 2, 3, -1, -2, 7)),
    **each("diagonal trace linalg.diagonal linalg.trace", "offset", choice(0, 1, -1, -2, 7)),
    **each("diagonal trace", "axis1 axis2", Draw.axis),
    "rot90.axes": lambda draw: draw.pick((0, 1), (1, 0), (draw.axis(), draw.axis()), (0,)),
    **each("append insert", "values", Draw.value),
    **each("insert delete", "obj", positions),
    **each(
        "split array_split hsplit vsplit dsplit",
        "indices_or_sections",
        choice(1, 2, 3, 0, [1, 3], [3, 1, 9], [-1], []),
    ),
    "block.arrays": blocks,
    "broadcast_arrays.subok": Draw.flag,
    f"{WINDOWS}.window_shape": lambda draw: draw.pick(1, 2, 0, (2, 2), (2,) * len(draw.shape)),
    f"{WINDOWS}.writeable": choice(False),
    **each("cross linalg.cross", "a b x1 x2", vectors_of_three),
    **each("cross", "axisa axisb axisc", choice(-1, 0, 1)),
    **each("cross linalg.cross", "axis", choice(-1, -1, -1, 0, 2)),
    "polyval.p": vector,
    "select.condlist": lambda draw: [
        draw.array(dtype="bool"),
        draw.other(draw.pick("?", "?", "b")),
    ],
    "select.choicelist": lambda draw: [draw.first(), draw.value()],
    **named("select.default ediff1d.to_end ediff1d.to_begin", Draw.value),
    **each("linalg.outer", "x1 x2", vector),
    "linalg.vecdot.axis": choice(-1, -1, 0, 1),
    "linalg.vecdot.x2": lambda draw: draw.pick(draw.array(), draw.other()),
    "linalg.multi_dot.arrays": chain,
    **linalg("det eig eigh eigvals eigvalsh inv matrix_power slogdet solve", "a", squares),
    **linalg("qr svd pinv lstsq", "a", matrices),
    **linalg("svdvals cond", "x", matrices),
    **linalg("solve lstsq", "b", right_hand_sides),
    **linalg("eigh eigvalsh", "UPLO", choice("L", "U", "x")),
    **linalg("svd pinv matrix_rank", "hermitian", Draw.flag),
    **linalg("pinv lstsq", "rcond", choice(None, 0.5)),
    **linalg("pinv matrix_rank", "rtol", choice(None, 0.5)),
    **each("linalg.svd", "full_matrices compute_uv", Draw.flag),
    "linalg.cholesky.a": positive_definite,
    "linalg.cholesky.upper": choice(True, False),
    "linalg.cond.p": choice(None, 2, -2, 1, "fro"),
    "linalg.matrix_rank.tol": choice(None, 1.5),
    "linalg.qr.mode": choice("reduced", "r", "r", "complete", "x"),
}

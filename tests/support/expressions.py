"""Random arithmetic, as the source of a kernel that both `numba.njit` and `cuda.jit` compile.

It leaves out what LLVM leaves undefined, and what a CPU and a GPU do differently.
"""

import random
import runpy

import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float32", "float64"]
DTYPES = ["bool_", *INTEGERS, *FLOATS]
ROWS, COLUMNS = 24, 64


class Writer:
    def __init__(self, seed, on_gpu):
        self.pick, self._on_gpu, self._column = random.Random(seed).choice, on_gpu, 0

    def element(self, dtypes):
        """No two in an expression are the same, so the compiler can cancel none."""
        self._column += 1
        return f"{self.pick(dtypes)}[rank, row, {self._column % COLUMNS}]"

    def whole(self, depth):
        if not depth:
            return self.element(INTEGERS)
        a, b = self.whole(depth - 1), self.whole(self.pick(range(depth)))
        constant = self.pick([1, 7, -3, 100_000, 0xFFFFFFFF, 2**63 + 5])
        x, y = self.pick([(a, b), (b, a), (a, constant), (constant, a), (a, self.truth(depth - 1))])
        return self.pick(
            [
                # The compiler may assume that no signed result overflows, unless it is hidden.
                *[f"(({x} {self.pick('+-*')} {y}) << zero)"] * 3,
                f"({x} {self.pick(['//', '%'])} {y})",
                f"({x} {self.pick('&|^')} {y})",
                f"({a} {self.pick(['<<', '>>'])} {self.pick([1, 31, 32, f'({b} & 63)'])})",
                f"({self.pick('-+~')}{a})",
                f"{self.pick(['abs', 'int', *(f'np.{each}' for each in INTEGERS)])}({a})",
                f"(np.{self.pick(['int8', 'uint8'])}({a}) ** {self.pick([2, 5, f'({b} & 3)'])})",
            ]
        )

    def truth(self, depth):
        a, b = self.any(depth), self.any(depth)
        compared = f"({a} {self.pick(['<', '<=', '==', '!=', '>', '>='])} {b})"
        flag = self.element(["bool_"])
        return self.pick([compared, compared, f"(~{compared})", f"({compared} & {flag})", flag])

    def any(self, depth):
        if not depth:
            return self.element([*INTEGERS, *FLOATS * 4])
        a, b = self.any(depth - 1), self.pick([self.any(depth - 1), self.any(0), 0.1, 3])
        real = self.element(FLOATS)
        exponent = self.pick([2, 3, -1, f"({self.whole(0)} & 3)"])
        return self.pick(
            [
                self.whole(depth),
                f"({a} {self.pick('+-')} {b} + np.uint8(zero))",
                f"({a} / {b})",
                f"({a} * {b} * one)",  # A GPU would fuse the product with a sum, unrounded.
                f"(({real} + one) ** {exponent} * one)",
                f"({real} {self.pick(['/'] if self._on_gpu else ['//', '%'])} {b})",
                f"{self.pick(['abs', 'float', 'np.float32', 'np.float64', '-'])}({a})",
                f"{self.pick(['min', 'max'])}({self.whole(depth - 1)}, {self.whole(0)})",
                f"({a} if {self.truth(0)} else {b})",
            ]
        )

    def statements(self):
        """Lines that leave a result in x, and whether that is sure to be an integer."""
        start, a, b = self.pick([0, 0.5, self.any(0), self.whole(0)]), self.any(0), self.whole(0)
        test, op = self.truth(0), self.pick("+-")
        return self.pick(
            [
                *[([f"x = {self.whole(self.pick([1, 1, 2, 3]))}"], True)] * 4,
                *[([f"x = {self.any(self.pick([1, 1, 2, 3]))}"], False)] * 4,
                ([f"x = {start}", f"if {test}:", f"    x = {a}", f"x = x {op} {b}"], False),
                ([f"x = {start}", f"for _ in range({b} & 3):", f"    x {op}= {a}"], False),
                ([f"x = either({test}, {start}, {a}) {op} {b}"], False),
            ]
        )


def random_kernel(seed, count, folder, jit, on_gpu=False):
    """The kernel, which leaves its results in its last two arguments, and the source of each."""
    writer, lines, sources = Writer(seed, on_gpu), [], []
    for index in range(count):
        statements, is_whole = writer.statements()
        sources.append("; ".join(statements))
        lines += [*statements, f"real[rank, row, {index}] = x"]
        lines += [f"whole[rank, row, {index}] = x"] * is_whole
    path = folder / f"kernel_{seed}.py"
    path.write_text(
        "import numpy as np\n"
        "@jit\ndef either(test, a, b):\n    if test:\n        return a\n    return b\n"
        f"@jit\ndef kernel(rank, {', '.join(DTYPES)}, zero, one, real, whole):\n"
        f"    for row in range({ROWS}):\n" + "".join(f"        {line}\n" for line in lines)
    )
    return runpy.run_path(str(path), {"jit": jit})["kernel"], sources


def random_arguments(seed, count):
    """Half of the integers lie at the ends of their ranges, or near 0."""
    chance, shape = np.random.default_rng(seed), (1, ROWS, COLUMNS)
    arrays = [chance.random(shape) < 0.5]
    for dtype in INTEGERS:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        ends = np.array([least, least + 1, max(least, -1), 0, 1, 2, most - 1, most], dtype)
        anywhere = chance.integers(least, most, shape, dtype)
        arrays.append(np.where(chance.random(shape) < 0.5, chance.choice(ends, shape), anywhere))
    for dtype in FLOATS:
        ends = chance.choice([0, 1, np.inf, np.nan], shape)
        anywhere = chance.normal(size=shape) * 10.0 ** chance.integers(-2, 6, shape)
        arrays.append(np.where(chance.random(shape) < 0.1, ends, anywhere).astype(dtype))
    results = np.zeros((1, ROWS, count)), np.zeros((1, ROWS, count), np.int64)
    return [*arrays, np.uint64(0), np.float32(1), *results]

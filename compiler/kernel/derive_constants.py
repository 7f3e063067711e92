"""Derives the maths library's constants, and prints them as `src/maths/constants.rs`.

Each polynomial interpolates its function at Chebyshev's nodes, and has the least degree that keeps
its share of the result's relative error below a sixteenth of the format's epsilon.

    python derive_constants.py | rustfmt > src/maths/constants.rs
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal, getcontext
from functools import cache
from math import factorial

# The table of 2/π has about 360 decimal digits.
getcontext().prec = 420
ZERO = Decimal(0)
ONE = Decimal(1)
TWO = Decimal(2)

Function = Callable[[Decimal], Decimal]


def horner(coefficients: list[Decimal], x: Decimal) -> Decimal:
    total = ZERO
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def series(coefficient: Callable[[int], Decimal], terms: int) -> Function:
    """The start of a power series."""
    coefficients = [coefficient(n) for n in range(terms)]
    return lambda x: horner(coefficients, x)


# This is atan(t) / t as a function of t², for a small t.
atan_ratio = series(lambda n: (-ONE) ** n / (2 * n + 1), 320)
PI = 16 * atan_ratio(ONE / 25) / 5 - 4 * atan_ratio(ONE / 239**2) / 239
TWO_OVER_PI_BITS = int(2 / PI * TWO ** (32 * 37))
getcontext().prec = 80

cos_of_root = series(lambda n: (-ONE) ** n / factorial(2 * n), 40)
erf_ratio = series(lambda n: 2 / PI.sqrt() * (-ONE) ** n / (factorial(n) * (2 * n + 1)), 220)


def erfc(x: Decimal) -> Decimal:
    return 1 - x * erf_ratio(x * x)


def atan_tail(z: Decimal) -> Decimal:
    # Halving the angle brings it to where the series converges quickly.
    divisor = 1 + (1 + z).sqrt()
    return (2 * atan_ratio(z / divisor**2) / divisor - 1) / z


@cache
def nodes(low: Decimal, high: Decimal, count: int) -> list[Decimal]:
    angles = [PI * (2 * i + 1) / (2 * count) for i in range(count)]
    return [(low + high + (high - low) * cos_of_root(it * it)) / 2 for it in angles]


def interpolate(function: Function, points: list[Decimal]) -> list[Decimal]:
    """The coefficients of the polynomial through the points, by Newton's divided differences."""
    differences = [function(x) for x in points]
    for order in range(1, len(points)):
        for i in reversed(range(order, len(points))):
            differences[i] = (differences[i] - differences[i - 1]) / (points[i] - points[i - order])
    coefficients: list[Decimal] = []
    for x, difference in zip(reversed(points), reversed(differences), strict=True):
        raised = [difference, *coefficients]
        coefficients = [a - x * b for a, b in zip(raised, [*coefficients, ZERO], strict=True)]
    return coefficients


@dataclass
class Format:
    name: str
    # The code of `struct` for the format.
    code: str
    mantissa_bits: int
    # The greatest magnitude of the logarithm of a positive number, rounded up.
    log_limit: int
    # From here on, erf rounds to 1.
    erf_limit: int

    def round(self, x: Decimal) -> float:
        return struct.unpack(self.code, struct.pack(self.code, float(x)))[0]

    def pair(self, x: Decimal, high: float) -> list[float]:
        return [high, self.round(x - Decimal(high))]

    def fit(self, function: Function, low: Decimal, high: Decimal, weight: Function) -> list[float]:
        """`weight` is what an error of the polynomial is multiplied by in the result."""
        samples = [(x, function(x), weight(x)) for x in nodes(low, high, 200)]
        bound = TWO ** -(self.mantissa_bits + 4)
        for count in range(1, 40):
            coefficients = interpolate(function, nodes(low, high, count))
            if all(abs((horner(coefficients, x) - y) * w) < bound for x, y, w in samples):
                return [self.round(it) for it in coefficients]
        raise ArithmeticError("no polynomial of a low degree is close enough")

    def constants(self) -> dict[str, list[float]]:
        half_ln_2 = Decimal("0.3467")
        atanh_limit = Decimal("0.0295")
        trig_limit = Decimal("0.617")
        erf_end = Decimal(self.erf_limit - 1)
        # The product of this with any exponent is exact.
        short = TWO ** (self.mantissa_bits - self.log_limit.bit_length() - 1)
        exp = series(lambda n: ONE / factorial(n + 2), 40)
        log = series(lambda n: TWO / (2 * n + 3), 40)
        long_log = series(lambda n: TWO / (2 * n + 5), 40)
        sin = series(lambda n: (-ONE) ** (n + 1) / factorial(2 * n + 3), 40)
        cos = series(lambda n: (-ONE) ** (n + 1) / factorial(2 * n + 2), 40)
        return {
            "ln_2": self.pair(TWO.ln(), float(round(TWO.ln() * short) / short)),
            "half_pi": self.pair(PI / 2, self.round(PI / 2)),
            "two_thirds": self.pair(TWO / 3, self.round(TWO / 3)),
            "exp": self.fit(exp, -half_ln_2, half_ln_2, lambda r: r),
            "log": self.fit(log, ZERO, atanh_limit, lambda z: z / 2),
            "long_log": self.fit(long_log, ZERO, atanh_limit, lambda z: z * z * self.log_limit / 2),
            "sin": self.fit(sin, ZERO, trig_limit, lambda z: z),
            "cos": self.fit(cos, ZERO, trig_limit, lambda z: z),
            "atan": self.fit(atan_tail, ZERO, ONE, lambda z: z / 2),
            "erf": self.fit(lambda z: erf_ratio(z) - 1, ZERO, ONE, lambda z: ONE / 2),
            "log_erfc": self.fit(lambda u: erfc(u + 1).ln(), ZERO, erf_end, lambda u: erfc(u + 1)),
        }


def main() -> None:
    print("//! `derive_constants.py` writes this file.\n")
    print("#![allow(clippy::approx_constant)]\n")
    print("use super::Constants;\n")
    for it in [Format("SINGLE", "f", 23, 104, 4), Format("DOUBLE", "d", 52, 746, 6)]:
        print(f"pub(super) const {it.name}: Constants = Constants {{")
        for name, numbers in it.constants().items():
            is_pair = name in ("ln_2", "half_pi", "two_thirds")
            print(f"{name}: {'' if is_pair else '&'}{numbers},")
        print("};\n")
    cbrt = interpolate(lambda x: x ** (ONE / 3), nodes(ONE, Decimal(8), 5))
    print("/// An estimate of the cube root of a number from 1 to 8.")
    print(f"pub(super) const CBRT: &[f64] = &{[float(it) for it in cbrt]};\n")
    words = [f"{TWO_OVER_PI_BITS >> 32 * i & 0xFFFFFFFF:#010x}" for i in reversed(range(39))]
    print("/// The bits of 2/π in words of 32, from the highest. Two words come before the point.")
    print(f"pub(super) const TWO_OVER_PI: &[u64] = &[{', '.join(words)}];")


if __name__ == "__main__":
    main()

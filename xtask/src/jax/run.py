"""Runs programs on Ebbtide and on JAX's CPU backend, and prints how they compare, by group.

It fails if a case goes wrong that known_failures.txt does not list, or if a listed one goes right.
"""

import argparse
import faulthandler
import random
import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import jax

# The harnesses look at these settings when they are imported.
jax.config.update("jax_platforms", "cpu,ebbtide")
jax.config.update("jax_enable_x64", True)

import harnesses  # noqa: E402
import large  # noqa: E402
import programs  # noqa: E402
import row_programs  # noqa: E402
from case import Case, difference  # noqa: E402

OUTCOMES = ["passed", "wrong", "refused", "error", "not on XLA"]
SECONDS_FOR_A_CASE = 600


def outcome_of(case: Case) -> tuple[str, str]:
    try:
        expected = case.run(jax.devices("cpu")[0])
    except Exception:
        return "not on XLA", ""
    try:
        results = case.run(jax.devices("ebbtide")[0])
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError) or "UNIMPLEMENTED" in str(error)
        return "refused" if is_refusal else "error", " ".join(str(error).split())[:300]
    differences = (difference(*pair) for pair in zip(results, expected, strict=True))
    found = next(filter(None, differences), None)
    return ("wrong", found) if found else ("passed", "")


def known_failures() -> dict[re.Pattern[str], str]:
    """The outcome that is expected of the cases whose names match each pattern."""
    lines = Path(__file__).with_name("known_failures.txt").read_text().splitlines()
    entries = (line.split() for line in lines if line and not line.startswith("#"))
    return {re.compile(pattern): outcome for outcome, pattern in entries}


def choose(options: argparse.Namespace) -> list[Case]:
    cases = [*harnesses.cases(), *large.cases(), *programs.cases(options.programs)]
    cases += row_programs.cases(options.programs)
    cases = [case for case in cases if re.search(options.only, f"{case.group}/{case.name}")]
    if options.sample is None:
        return cases
    # Taking from each group in turn keeps the large ones from crowding out the others.
    random.Random(options.seed).shuffle(cases)
    taken: Counter[str] = Counter()
    turns = []
    for case in cases:
        taken[case.group] += 1
        turns.append(taken[case.group])
    order = sorted(range(len(cases)), key=turns.__getitem__)
    return [cases[position] for position in order[: options.sample]]


def print_table(counts: dict[str, Counter[str]]) -> None:
    print(f"\n{'group':<34}" + "".join(f"{outcome:>12}" for outcome in OUTCOMES))
    for group, count in [*sorted(counts.items()), ("all", sum(counts.values(), Counter[str]()))]:
        print(f"{group:<34}" + "".join(f"{count[outcome]:>12}" for outcome in OUTCOMES))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that a case's GROUP/NAME contains")
    parser.add_argument("--sample", type=int, help="run only this many, spread over the groups")
    parser.add_argument("--seed", type=int, default=0, help="which sample")
    parser.add_argument(
        "--programs", type=int, default=200, help="how many random programs of each kind"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    known = known_failures()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    surprises = 0
    for case in choose(options):
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
        outcome, details = outcome_of(case)
        jax.clear_caches()
        counts[case.group][outcome] += 1
        listed = (it for pattern, it in known.items() if pattern.fullmatch(case.name))
        expected = next(listed, "passed")
        if outcome != expected:
            surprises += 1
            print(f"{case.name}: {outcome}, not {expected}: {details}", flush=True)
    print_table(counts)
    passed = sum(count["passed"] for count in counts.values())
    print(f"{passed} passed, {surprises} not as expected")
    return 1 if surprises or not passed else 0


if __name__ == "__main__":
    sys.exit(main())

"""Compares pairs of formulas, one JSON line at a time.

It is a process of its own because SymPy can spend hours in one call, where no Python handler can stop it.
"""

import json
import logging
import re
import resource
import signal
import sys
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Expr

CPU_SECONDS = 5  # for one comparison
MEMORY_BYTES = 2**31

_RESPELLINGS = {
    r"(?<=\d)(?:,\\! *|\\,)(?=\d{3})": "",  # between thousands
    r"(?<!\\)\\[,;!]": " ",
    "\u00b0": r"^\\circ",
    "\u03c0": r"\\pi ",
    "\u2212": "-",
    r"\u221a(\d+)": r"\\sqrt{\1}",
}
_BASE = re.compile(r"\d+_\{?(\d+)\}?")


def same(reference: str, answer: str) -> bool:
    def read(formula: str) -> list[Any]:
        for spelling, usual in _RESPELLINGS.items():
            formula = re.sub(spelling, usual, formula)
        latex = [LatexExtractionConfig(boxed_match_priority=0)]  # the other kind of extraction calls eval
        return parse(
            rf"\boxed{{{formula.strip()}}}", latex, extraction_mode="first_match", parsing_timeout=None
        )

    right, given = read(reference), read(answer)
    if not verify(right, given, timeout_seconds=None):
        return False
    # math-verify overlooks a numeral's base, and rounds to six places however small the numbers are.
    if len({match[1] for match in map(_BASE.fullmatch, (reference, answer)) if match}) > 1:
        return False
    a, b = right[0], given[0]
    if all(isinstance(x, Expr) and x.is_number and x.is_finite for x in (a, b)) and 0 < abs(a.evalf()) < 1e-3:
        return bool(abs((b / a).evalf() - 1) < 1e-6)
    return True


def main() -> None:
    logging.disable()
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # unhandled, so the kernel ends the process
        print(json.dumps(same(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()

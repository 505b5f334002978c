"""Compares pairs of formulas, one JSON line at a time.

It is a process of its own because SymPy can spend hours in one call, where no Python handler can stop it.
"""

import json
import logging
import resource
import signal
import sys

CPU_SECONDS = 5  # for one comparison
MEMORY_BYTES = 2**31


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its input does
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    latex = [LatexExtractionConfig(boxed_match_priority=0)]  # the other kind of extraction calls eval
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # unhandled, so the kernel ends the process
        reference, answer = (
            parse(rf"\boxed{{{formula}}}", latex, extraction_mode="first_match", parsing_timeout=None)
            for formula in json.loads(line)
        )
        print(json.dumps(verify(reference, answer, timeout_seconds=None)), flush=True)


if __name__ == "__main__":
    main()

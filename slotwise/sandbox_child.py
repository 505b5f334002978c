"""The process in which one model-written program runs. `sandbox.py` starts it and decides its limits.

It confines itself, runs the program, and reports a token that the program was never shown.
It starts once for each program, so it imports as little as it can.
"""

import marshal
import os
import resource
import sys

PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 1, 22, 38
SECCOMP_MODE_FILTER, SIGKILL = 2, 9
LANDLOCK_RESTRICT_SELF = 446


def confine(ruleset: int, call_filter: bytes) -> None:
    import ctypes

    class Filter(ctypes.Structure):
        _fields_ = (("instructions", ctypes.c_ushort), ("code", ctypes.c_char_p))

    libc, bpf = ctypes.CDLL(None, use_errno=True), Filter(len(call_filter) // 8, call_filter)
    for function, *arguments in (
        (libc.prctl, PR_SET_PDEATHSIG, SIGKILL, 0),
        (libc.prctl, PR_SET_NO_NEW_PRIVS, 1, 0),
        (libc.syscall, LANDLOCK_RESTRICT_SELF, ruleset, 0),
        (libc.prctl, PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(bpf)),
    ):
        if function(*map(ctypes.c_long, (*arguments, 0, 0))) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.close(ruleset)


def main() -> None:
    job = marshal.load(sys.stdin.buffer)
    report, token, parts = job["report"], job["token"], job["parts"]
    for limit, most in job["limits"].items():
        ceiling = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if ceiling == resource.RLIM_INFINITY else min(most, ceiling),) * 2)
    if job["call_filter"]:
        confine(job["ruleset"], job["call_filter"])
    sys.path += job["packages"]
    module = sys.modules["solution"] = type(sys)("solution")  # not __main__, so demonstrations do not run
    write, leave, run = os.write, os._exit, exec  # the program may replace these
    write(report, b"started\n")
    try:
        # All are compiled first, and apart: the program cannot comment out or swallow its tests.
        for code in [compile(part, "<program>", "exec") for part in parts]:
            run(code, vars(module))
        write(report, token)
    except BaseException as error:
        write(report, type(error).__name__.encode())
    finally:
        leave(0)


if __name__ == "__main__":
    main()

"""Running model-written Python, confined by the Linux kernel.

Landlock decides which files a program may open, seccomp which system calls it may make, and resource
limits how much it may use. None needs privileges or namespaces, so they also work inside containers.
"""

import ctypes
import errno
import fcntl
import marshal
import os
import re
import resource
import secrets
import signal
import struct
import subprocess
import sys
import sysconfig
import termios
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp

FILE_BYTES = 2**24  # of what a program prints, and of each file that it writes
WRITTEN_BYTES = 2**26  # of all of them together
PATIENCE = 3  # a program that sleeps, or shares its core, gets this many times its CPU limit on the clock

_CHILD = [sys.executable, "-S", "-P", "-B", "-Xutf8", str(Path(__file__).with_name("sandbox_child.py"))]
_PACKAGES = list(dict.fromkeys(map(sysconfig.get_path, ("purelib", "platlib"))))
_LIBRARIES = [
    *_PACKAGES,
    sysconfig.get_path("stdlib"),
    *(f"{root}/{lib}" for root in (sys.base_prefix, "", "/usr") for lib in ("lib", "lib64")),
    "/usr/share/zoneinfo",
]

# From linux/landlock.h.
_CREATE_RULESET, _ADD_RULE, _ASK_VERSION, _PATH_BENEATH = 444, 445, 1, 1
_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(1, 6))
_MAKE_DIR, _MAKE_FILE, _REFER, _TRUNCATE = (1 << bit for bit in (7, 8, 13, 14))
_READ = _READ_FILE | _READ_DIR
_OWN = _READ | _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER | _TRUNCATE

# Every other call fails: so no new process or program, no network, no signal to others, no change of mode.
_ALLOWED_CALLS = """
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 pipe pipe2 fsync ftruncate
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd
    chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2
    brk mmap munmap mremap mprotect madvise futex set_robust_list rseq sched_yield sched_getaffinity
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm setitimer restart_syscall exit exit_group
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage getrandom
    getpid gettid getuid geteuid getgid getegid uname sysinfo
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait socketpair getsockname recvfrom
"""
_CLONE_THREAD = 0x10000


def run_program(parts: Sequence[str], seconds: int, megabytes: int, confined: bool = True) -> str | None:
    """Run pieces of source in one module. None if the last ran to its end, or else what went wrong."""
    limits = {resource.RLIMIT_CPU: seconds, resource.RLIMIT_FSIZE: FILE_BYTES, resource.RLIMIT_CORE: 0}
    limits[resource.RLIMIT_NOFILE] = 64
    if sys.platform == "linux":  # macOS refuses it
        limits[resource.RLIMIT_AS] = megabytes * 2**20
    token = secrets.token_hex()
    with ExitStack() as stack:
        stack.callback(_remove, folder := mkdtemp(prefix="slotwise-"))
        report, printed = (stack.enter_context(TemporaryFile()) for _ in range(2))
        job = {"parts": list(parts), "report": report.fileno(), "token": token.encode(), "limits": limits}
        job |= {"packages": _PACKAGES, "call_filter": _call_filter() if confined else None}
        descriptors = [report.fileno()]
        if confined:
            job["ruleset"] = ruleset = _ruleset(folder)
            stack.callback(os.close, ruleset)
            descriptors.append(ruleset)
        environment = {"HOME": folder, "TMPDIR": folder, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
        environment |= {"MALLOC_ARENA_MAX": "1", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        child = subprocess.Popen(
            _CHILD,
            stdin=subprocess.PIPE,
            stdout=printed,
            stderr=printed,
            cwd=folder,
            env=environment,
            pass_fds=descriptors,
            start_new_session=True,
        )
        stopped = _finish(child, marshal.dumps(job), PATIENCE * seconds)
        report.seek(0)
        started, _, outcome = report.read(200).decode(errors="replace").partition("\n")
        if not started and child.returncode == 1:
            printed.seek(0)
            raise OSError(f"the sandbox did not start: {printed.read().decode(errors='replace')[-300:]}")
    if outcome == token:
        return None
    return stopped or outcome or ("timed out" if child.returncode == -signal.SIGKILL else "ended early")


def _finish(child: subprocess.Popen[bytes], job: bytes, seconds: float) -> str | None:
    """Wait for the child to end, and say why if it had to be stopped."""
    ended, reasons, deadline = threading.Event(), [], time.monotonic() + seconds

    def watch() -> None:  # in a thread, since polling for the end would double the time of a typical program
        while not ended.wait(0.05):
            if (late := time.monotonic() > deadline) or _written(child.pid) > WRITTEN_BYTES:
                reasons.append("timed out" if late else "wrote too much")
                return child.kill()

    threading.Thread(target=watch).start()
    try:
        child.communicate(job)
    finally:
        ended.set()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    return next(iter(reasons), None)


def _written(pid: int) -> int:
    """The bytes that a process has written in all. The kernel's own limit is on each file alone."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())))
    return 0


def _remove(folder: str) -> None:
    try:
        Path(folder).rmdir()
    except OSError:  # shutil.rmtree would fail on a deep tree
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], check=False)


@cache
def obstacle() -> str | None:
    """Why programs cannot be confined on this machine, if they cannot."""
    if sys.platform != "linux":
        return "it needs Linux"
    try:
        return run_program([], seconds=10, megabytes=1024)
    except (OSError, RuntimeError) as error:  # pyseccomp raises the latter without libseccomp
        return str(error)


def _landlock(call: int, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(word) if isinstance(word, int) else word for word in (call, *arguments))
    if (result := _libc().syscall(*words)) < 0:
        raise OSError(
            f"Landlock, of Linux 5.13 and later, is not available ({os.strerror(ctypes.get_errno())})"
        )
    return result


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _ruleset(folder: str) -> int:
    """Lets a program read Python and the system's libraries, and write in `folder`."""
    version = _landlock(_CREATE_RULESET, None, 0, _ASK_VERSION)
    known = (1 << min(12 + version, 15)) - 1  # 13 rights at first, and one more in versions 2 and 3
    ruleset = _landlock(_CREATE_RULESET, struct.pack("Q", known), 8, 0)
    files = {"/etc/ld.so.cache": _READ_FILE, "/dev/urandom": _READ_FILE, os.devnull: _READ_FILE | _WRITE_FILE}
    for path, rights in (dict.fromkeys(_LIBRARIES, _READ) | files | {folder: _OWN}).items():
        with suppress(FileNotFoundError):
            place = os.open(path, os.O_PATH)
            _landlock(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights & known, place), 0)
            os.close(place)
    return ruleset


@cache
def _call_filter() -> bytes:
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, Arg, SyscallFilter

    calls = SyscallFilter(ERRNO(errno.EACCES))
    for name in _ALLOWED_CALLS.split():
        calls.add_rule(ALLOW, name)
    # Before Linux 6.2, Landlock lets a file that is opened for reading be emptied.
    for name, flags in (("open", 1), ("openat", 2)):
        calls.add_rule(ALLOW, name, Arg(flags, MASKED_EQ, os.O_TRUNC, 0))
        for mode in (os.O_WRONLY, os.O_RDWR):
            calls.add_rule(ALLOW, name, Arg(flags, MASKED_EQ, os.O_ACCMODE, mode))
    for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, fcntl.F_DUPFD_CLOEXEC):
        calls.add_rule(ALLOW, "fcntl", Arg(1, EQ, command))
    calls.add_rule(ALLOW, "ioctl", Arg(1, EQ, termios.FIONBIO))  # asyncio's
    calls.add_rule(ALLOW, "prlimit64", Arg(2, EQ, 0))  # reading a limit, not raising it
    calls.add_rule(ALLOW, "clone", Arg(0, MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    calls.add_rule(
        ERRNO(errno.ENOSYS), "clone3"
    )  # its flags cannot be checked; the C library then uses clone
    with TemporaryFile() as file:
        calls.export_bpf(file)
        file.seek(0)
        return file.read()

"""One writer at a time, and files that are either whole or absent."""

import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from slotwise.errors import InputError


@contextmanager
def exclusive(lock: Path, refusal: str) -> Iterator[None]:
    """Keep other processes out of the block. The lock ends with the process that holds it."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock, timeout=0).acquire()
    except Timeout:
        raise InputError(refusal) from None
    with held:
        yield


@contextmanager
def claiming(output: Path) -> Iterator[None]:
    """Be the only process that writes `output`, and clear what a killed one left half written."""
    with exclusive(lock := output.with_name(f".{output.name}.lock"), f"another process is writing {output}"):
        for partial in output.parent.glob(f".{glob.escape(output.name)}.[0-9]*.partial"):
            partial.unlink()
        try:
            yield
        finally:
            with suppress(OSError):  # Windows does not delete an open file
                lock.unlink()


@contextmanager
def writing_weights(folder: Path) -> Iterator[None]:
    """safetensors and torch report a full disk by exceptions of their own."""
    try:
        yield
    except (SafetensorError, RuntimeError) as error:
        if not re.search("I/O error|enforce fail at inline_container", str(error)):
            raise
        raise OSError(f"cannot write to {folder}; is the disk full? ({error})") from error


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder for files that are moved elsewhere once they are whole."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        with writing_weights(folder.parent):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once the block has ended without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

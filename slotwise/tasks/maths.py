"""Grading mathematics: the answer is found here, and compared by math-verify in a worker process."""

import atexit
import json
import re
import subprocess
import sys
from pathlib import Path

from slotwise.tasks.answers import announced, conclusion, last_box, standing, without_special_tokens
from slotwise.tasks.base import NO_ANSWER, Grade

_WORKER = [sys.executable, "-P", str(Path(__file__).with_name("maths_worker.py"))]
_FORMULA = re.compile(r"(?<!\\)\$\$?((?:\\.|[^$\\])+)(?:\$|\Z)|\\\((.+?)\\\)|\\\[(.+?)(?:\\\]|\Z)")
_NUMBER = re.compile(r"(?<![\w^])-?\d+(?:,\d{3})*(?:\.\d+)?(?:/\d+)?")
_BETWEEN_FORMULAS = re.compile(r"(?:\$|\\\))(?:,|,? and|,? or) (?:\$|\\\()")
_INTEGER = re.compile(r"0|-?[1-9]\d*")

_idle: list[subprocess.Popen[str]] = []  # one is started for each thread that needs one at the same time


def grade_maths(reference: str, output: str) -> Grade:
    if (answer := final_formula(output)) is None:
        return NO_ANSWER
    if answer == reference or (_INTEGER.fullmatch(answer) and _INTEGER.fullmatch(reference)):
        return Grade(answer == reference, answer)
    same = _compare(reference, answer)
    return Grade(bool(same), answer, {"error": "too costly to compare"} if same is None else {})


def final_formula(output: str) -> str | None:
    """The announced result, or else the last formula of the conclusion."""
    output = standing(output)
    if box := last_box(without_special_tokens(output)):
        return re.sub(r"(?<=[\d}])\.\Z", "", box.strip("$"))
    if text := next(announced(output), None):
        text = _BETWEEN_FORMULAS.sub(", ", text)  # formulas in a row are a list of answers
        # Without delimiters, a formula ends at the first full stop or word after it.
        return next(iter(_formulas(text)), re.split(r"\. |(?<=[\d})]),? [a-z]{3}", text)[0].rstrip(". "))
    line = conclusion(output)
    if line and not re.search(r"(?<![\\\w])[^\W\d]{3,}|(?<!\\)\$|\\[(\[\]]", line):
        return line.rstrip(".") or None
    return next(reversed(_formulas(line) or _NUMBER.findall(line)), None)


def _formulas(text: str) -> list[str]:
    return ["".join(groups).strip(". ") for groups in _FORMULA.findall(text)]


def _compare(reference: str, answer: str) -> bool | None:
    """None if the worker died of its limit on time."""
    try:
        worker = _idle.pop()
    except IndexError:
        # In a session of its own, so that Ctrl-C passes it by. It ends when its input does.
        worker = subprocess.Popen(
            _WORKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        if not worker.stdout or not worker.stdout.readline():
            raise OSError("math-verify did not start") from None
    assert worker.stdout
    print(json.dumps([reference, answer]), file=worker.stdin, flush=True)
    if reply := worker.stdout.readline():
        _idle.append(worker)
        return json.loads(reply)
    worker.communicate()
    return None


@atexit.register
def _stop_workers() -> None:
    for worker in _idle:
        worker.kill()
        worker.communicate()

"""Finding the final answer in a model's output. Every search here takes time linear in the text."""

import re
from collections.abc import Iterator
from fractions import Fraction

from slotwise.tasks.base import NO_ANSWER, Grade

LONGEST_ANSWER = 1000  # characters

_SPECIAL_TOKEN = re.compile(r"<\|\w{1,40}\|>")
_BOX = re.compile(r"(?:boxed|\\fbox) ?\{|\\boxed +([^\s${]+)")
_EMPTY_BOX = re.compile(r"\\boxed\{[ .]*+\}")
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$,]|\\[()\[\], ]|\\q?quad|\\text\{ ?(?:and|or) ?\}|and|or)*+(?:\w ?= ?)?\\?"
)
# Ways to announce a result, the most deliberate first. A numbered heading is not one.
_ANNOUNCEMENTS = [
    re.compile(r"#### *+(?=-?\$?\d)(?!\d+[.)] +[^\W\d])"),
    re.compile(r"(?i:\banswer\**(?: is\b| would be\b| ?:| ?=)|<answer>)(?:[\s:]|\*\*)*+|\nA: (?=\S++\s*+\Z)"),
]
# A line that stops inside a sum or a formula, or after a word that cannot end a sentence.
_CUT_OFF = re.compile(
    r"(?:[-+*/=,:(]| [-+*/] [\d.]*\d|(?:<<|\\[(\[])(?:(?!>>|\\[)\]]).)*"
    r"|\s(?:a|an|the|of|to|for|from|in|by|with|and|or|is|are|so|we|both))\Z"
)
_DECIMAL = r"(?:\d++(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(rf"((?<![\w)])-)?\$?({_DECIMAL})(?:/({_DECIMAL}))?")


def without_special_tokens(output: str) -> str:
    return _SPECIAL_TOKEN.sub("", output)


def last_box(text: str) -> str | None:
    """What the last box that is not empty holds. Boxes in a row are a list of answers."""
    contents: list[str] = []
    following = len(text)  # where the first of those boxes begins
    for match in reversed(list(_BOX.finditer(text))):
        content, end = (match[1], match.end()) if match[1] else _braced(text, match.end(), following)
        if contents and not _BETWEEN_BOXES.fullmatch(text, end, following):
            break
        if content.strip():
            contents.append(content.strip())
        following = match.start()
    return ", ".join(dict.fromkeys(reversed(contents)))[:LONGEST_ANSWER] or None


def _braced(text: str, start: int, limit: int) -> tuple[str, int]:
    """A group's content and its end. One that is never closed ends with its line."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()], brace.end()
    line = re.split(r"\n|</", text[start:limit], maxsplit=1)[0]
    return line, start + len(line)


def announced(output: str) -> Iterator[str]:
    """What an output gives as its result: the most deliberate way first, and of each way the latest."""
    text = _EMPTY_BOX.sub("", without_special_tokens(output))
    if box := last_box(text):
        yield box
    for pattern in _ANNOUNCEMENTS:
        for match in reversed(list(pattern.finditer(text))[-8:]):
            rest = text[match.end() : match.end() + LONGEST_ANSWER]
            rest = re.sub(r"\A(\\\[|\$\$)\s+", r"\1", rest)  # a displayed formula has a line of its own
            if line := re.split(r"\n|</answer>", rest, maxsplit=1)[0].strip(" *\r"):
                yield line


def conclusion(output: str) -> str:
    """The last line of an output that announces nothing; empty if it was cut off in mid-sentence."""
    text = re.sub(r"</\w+>", "", _EMPTY_BOX.sub("", without_special_tokens(output))).rstrip(" *\r\n")
    line = text.rpartition("\n")[2].strip()
    if line in (r"\]", "$$"):  # the end of a formula that has lines of its own
        line = " ".join(text[text.rfind(line.replace("]", "["), 0, -2) :].split())
    return "" if len(line) > LONGEST_ANSWER or _CUT_OFF.search(line) else line


def final_number(output: str) -> str | None:
    """The number announced as the result, or else the last one of the conclusion."""
    for text in announced(output):
        # What follows the first sentence is comment, and what precedes its last equals sign is working.
        sentence = re.split(r"\. | \((?![^()]*\)[^()=]*=)|\bbecause\b|\bsince\b", text, maxsplit=1)[0]
        if numbers := _numbers(sentence.rpartition("=")[2]) or _numbers(text):
            return numbers[0]
    return next(reversed(_numbers(conclusion(output))), None)


def _numbers(text: str) -> list[str]:
    text = re.sub(r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})", ",", text).replace("\\$", "$").replace("\u2212", "-")
    text = re.sub(r"\\[dt]?frac\{([\d.,]+)\}\{([\d.,]+)\}", r"\1/\2", text)
    return [
        f"{sign}{top}/{bottom}".rstrip("/").replace(",", "") for sign, top, bottom in _NUMBER.findall(text)
    ]


def _value(number: str | None) -> Fraction | None:
    top, _, bottom = (number or "0/0").partition("/")
    return Fraction(top) / divisor if (divisor := Fraction(bottom or 1)) else None


def grade_number(reference: str, output: str) -> Grade:
    if (answer := final_number(output)) is None:
        return NO_ANSWER
    return Grade(_value(answer) == _value(final_number(reference)), answer)

"""Finding the final answer in a model's output. Every search here takes time linear in the text."""

import re
from collections.abc import Iterator
from fractions import Fraction

from slotwise.tasks.base import NO_ANSWER, Grade

LONGEST_ANSWER = 1000  # characters

_SPECIAL_TOKEN = re.compile(r"<\|\w{1,40}\|>|</s>(?=\s*+\Z)")
_BOX = re.compile(r"(?:boxed|\\fbox) ?\{|\\boxed +([^\s${]+)")
_EMPTY_BOX = re.compile(r"\\boxed\{[ .]*+\}")
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$,]|\\[()\[\], ]|\\q?quad|\\text\{ ?(?:and|or) ?\}|and|or)*+(?:\w ?= ?)?\\?"
)
# Ways to announce a result, the most deliberate first. A numbered heading is not one.
_ANNOUNCEMENTS = [
    re.compile(r"#### *+(?=-?\$?\d)(?!\d+[.)] +[^\W\d])"),
    re.compile(
        r"(?i:(?<!find the )(?<!get the )\banswer(?: to (?:the|this) (?:question|problem))?[*\"]*+"
        r"(?: is\b| (?:would|must|should) be\b| ?[:=]| - )|<answer>"
        r"|(?m:^)[#* ]*+final answer[* \r]*+\n)(?:[\s:]|\*\*)*+|\nA: (?=\S++\s*+\Z)"
    ),
]
_SECOND_THOUGHT = re.compile(
    r"</think>|\b(?:wait(?:[,.!]| no\b)|(?:hmm|no),? (?:wait|actually)|actually,|on second thought"
    r"|correction:|try again|i made a mistake|that(?:'s| is| was) (?:wrong|incorrect|not right))",
    re.IGNORECASE,
)
# A closing line that says nothing: a fence, a rule or a courtesy.
_SIGN_OFF = re.compile(
    r"[\s*`_-]*+(?:(?:(?:I )?hope (?:this|that|it)|(?:please )?let me know|feel free)\b\D*)?", re.IGNORECASE
)
# A line that stops inside a sum or a formula, or after a word that cannot end a sentence.
_CUT_OFF = re.compile(
    r"(?:[-+*/=,:(]| [-+*/] [\d.]*\d|(?:<<|\\[(\[])(?:(?!>>|\\[)\]]).)*"
    r"|\s(?:a|an|the|of|to|for|from|in|by|with|and|or|is|are|so|we|both))\Z"
)
_DECIMAL = r"(?:\d++(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(rf"((?<![\w)])-)?\$?({_DECIMAL})(?:/({_DECIMAL}))?")
# What makes a number only a part of the answer: more of a formula, or a rival.
_GOES_ON = re.compile(
    r" ?(?:\^(?!\{?\\circ)|\\(?:sqrt|pi)|(?:[+*\u00d7]|\\times|\\cdot) ?\d)|-\d| - [\d.]+\Z"
    r"|(?:,? or|,) \$?-?[\d.]+\Z"
)
_OPENING_CLAUSE = re.compile(r"\A(?:(?:after|before|if|when|with|in|for|over|at|since) .*?, )", re.IGNORECASE)


def without_special_tokens(output: str) -> str:
    return _SPECIAL_TOKEN.sub("", output)


def second_thoughts(output: str) -> str:
    """What follows the last place where an output corrects itself; empty if it never does."""
    *earlier, rest = _SECOND_THOUGHT.split(output)
    return rest if earlier else ""


def standing(output: str) -> str:
    """An output without the answers that it takes back."""
    rest = second_thoughts(output)
    if any(not re.match("[a-z]{2}", text) for text in announced(rest)):  # as opposed to "is in dollars"
        return rest
    return output.rpartition("</think>")[2].strip() or output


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
            line = re.split(r"\n|</answer>", rest, maxsplit=1)[0]
            line = re.sub(r"\A([^*]*[^*\s])\*\*(?=[ .,]|\Z)", r"\1", line)  # the end of bold type
            if line := line.strip(" *\r"):
                yield line


def conclusion(output: str) -> str:
    """The last line of an output that announces nothing; empty if it was cut off in mid-sentence."""
    lines = re.sub(r"</\w+>", "", _EMPTY_BOX.sub("", without_special_tokens(output))).split("\n")
    while lines and _SIGN_OFF.fullmatch(lines[-1]):
        lines.pop()
    text = "\n".join(lines).rstrip(" *\r")
    line = text.rpartition("\n")[2].strip()
    if line in (r"\]", "$$"):  # the end of a formula that has lines of its own
        line = " ".join(text[text.rfind(line.replace("]", "["), 0, -2) :].split())
    return "" if len(line) > LONGEST_ANSWER or _CUT_OFF.search(line) else line


def final_number(output: str) -> str | None:
    """The number announced as the result, or else the last one of the conclusion."""
    # "Answer:" at the head of several sentences opens the working.
    output = re.sub(
        r"\A\W*+Answer:[\s*]*+(?=[A-Z][^.\n]*+[.\n]\s*+(?!Expl|Check)[A-Z])", "", standing(output)
    )
    for text in announced(output):
        # What follows the first sentence is comment, and what precedes its last equals sign is working.
        clause = _OPENING_CLAUSE.sub("", text)
        clause = re.split(r"\. | \((?![^()]*\)[^()=]*=)|\b(?:because|since)\b|, (?:as|which)\b", clause)[0]
        for said in map(_plain, (clause.rpartition("=")[2], text)):
            if match := _NUMBER.search(said):
                return said.strip() if _GOES_ON.match(said.rstrip(". "), match.end()) else _numbers(said)[0]
    line = conclusion(output)
    bold = _numbers(" ".join(filter(_NUMBER.match, line.split("**")[1:-1:2])))
    return next(reversed(bold if len(bold) == 1 and "=" not in line else _numbers(line)), None)


def _plain(text: str) -> str:
    text = re.sub(r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})", ",", text).replace("\\$", "$")
    text = re.sub(r"\u2212|\u2013(?=\d)", "-", re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text))
    text = re.sub(r"\\[dt]?frac\{([\d.,]+)\}\{([\d.,]+)\}", r"\1/\2", text)
    return re.sub(r"(?<![\d.,/])(\d+) +(\d+)/(\d+)", _improper, text)


def _improper(mixed: re.Match[str]) -> str:
    whole, top, bottom = map(int, mixed.groups())
    return f"{whole * bottom + top}/{bottom}"


def _numbers(text: str) -> list[str]:
    found = _NUMBER.findall(_plain(text))
    return [f"{sign}{top}/{bottom}".rstrip("/").replace(",", "") for sign, top, bottom in found]


def _value(number: str | None) -> Fraction | None:
    if not number or not _NUMBER.fullmatch(number):
        return None
    top, _, bottom = number.partition("/")
    return Fraction(top) / divisor if (divisor := Fraction(bottom or 1)) else None


def grade_number(reference: str, output: str) -> Grade:
    if (answer := final_number(output)) is None:
        return NO_ANSWER
    value = _value(answer)
    return Grade(value is not None and value == _value(final_number(reference)), answer)

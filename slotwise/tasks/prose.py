"""Cutting a worked solution into sentences, never inside a formula, a diagram or a block of code."""

import itertools
import re

_TOKEN = re.compile(r"\\(?:begin|end)\b|\\.|\$\$|[${}]|\[/?asy\]|```", re.DOTALL)
_CLOSERS = {
    "$": "$",
    "$$": "$$",
    r"\[": r"\]",
    r"\(": r"\)",
    "{": "}",
    r"\begin": r"\end",
    "[asy]": "[/asy]",
    "```": "```",
}
_VERBATIM = ("[/asy]", "```")
# A dollar that a sum of money follows, in a line where no later dollar closes a formula.
_PRICE = re.compile(r"\$\d[^$\n\\^]*(?:\n|\Z|\s\$\d)")

_LOOK_BACK = 100  # characters that decide whether a gap ends a sentence
_SENTENCE_END = re.compile(r"""[.!?](?:[\s$)"'*}]|\\[\])]|\\end\{[\w*]+\})*\Z""")
_NO_END = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|St|vs|e\.g|i\.e)|(?<![\w'])[A-Z]|^[ \t*#]*(?:Step )?\d+)\.\**\Z", re.M
)
_LEAD_IN = re.compile(r"(?:[:,]\**|^(?:#{1,3} |\*\*|Step \d+:).*[^.\n])\Z", re.MULTILINE)  # or a heading
_CONTINUATION = re.compile(r"[a-z=,.]|\$\$|\\\[|\\begin")


def split_prose(text: str, sentences: bool = True) -> list[str]:
    """Without `sentences`, it is cut at the ends of lines only."""
    text = text.replace("\r\n", "\n").strip()
    cuts, outside = [0], _outside(text)
    for gap in re.finditer(r"\s+", text):
        if not outside[gap.start()] or _CONTINUATION.match(text, gap.end()):
            continue
        before = text, max(gap.start() - _LOOK_BACK, cuts[-1]), gap.start()
        if "\n" in gap[0]:
            ends = not _LEAD_IN.search(*before)
        else:
            ends = sentences and bool(_SENTENCE_END.search(*before)) and not _NO_END.search(*before)
        if ends:
            cuts.append(gap.start())
    return [text[start:end].strip() for start, end in itertools.pairwise([*cuts, len(text)]) if start < end]


def _outside(text: str) -> bytearray:
    """For each character, whether every delimiter before it has been closed."""
    outside, awaited, opened = bytearray(b"\1" * len(text)), [""], 0
    for match in _TOKEN.finditer(text):
        if (token := match[0]) == "$$" and awaited[-1] == "$":  # one formula ends where the next begins
            continue
        if token == awaited[-1]:
            awaited.pop()
            if len(awaited) == 1:
                outside[opened : match.end()] = bytes(match.end() - opened)
        elif token in _CLOSERS and awaited[-1] not in _VERBATIM and not _PRICE.match(text, match.start()):
            if len(awaited) == 1:
                opened = match.start()
            awaited.append(_CLOSERS[token])
    if len(awaited) > 1:
        outside[opened:] = bytes(len(text) - opened)
    return outside

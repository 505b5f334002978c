"""Multiple choice. A statement is the question, then a line for each option, lettered from A."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from slotwise.errors import InputError
from slotwise.tasks.answers import announced, without_special_tokens
from slotwise.tasks.base import NO_ANSWER, Grade, Problem, Task, Thoughts, lettered

_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|\\[()\[\]]|[*_${}`\"]")
# A letter on its own. The article and the pronoun are told from it by the word that follows.
_LETTER = re.compile(
    r"(?i:(?:the )?(?:option|choice|letter):? )?"
    r"(?:[(\[]([A-Za-z])[)\]]"
    r"|([A-Z])(?![\w']|-\w)(?!(?<=[AI]) (?!because|since|as\b|is\b|and\b|or\b)[a-z\d])"
    r"|([a-z])[.)]?\Z)"
)
_ANOTHER_LETTER = re.compile(r" ?(?:,|/|or|and) ?\(?[A-Z]\)?(?![\w']| [a-z])")
_VERDICTS = re.compile(
    r"(?:(?:correct|best|right) (?:option|choice) ?(?:is:?|:)|I (?:choose|pick))\s*+(?=(.{1,200}))"
    r"|(?<!\w)\(?([A-Z])\)? is (?:the )?(?:correct|best|right)\b"
)


@dataclass(frozen=True)
class MultipleChoice(Task):
    instruction = 'Reason step by step, then write "The answer is" and the letter.'

    def problem_id(self, statement: str) -> str:
        """The same in whichever order the options stand."""
        question, options = parse_statement(statement)
        return super().problem_id("\n".join([question, *sorted(options, key=str.casefold)]))

    def finished(self, statement: str, thoughts: Thoughts) -> bool:
        options = parse_statement(statement)[1]
        return any(_named_option(text, options) for text in announced(thoughts[-1]))

    def grade(self, problem: Problem, output: str) -> Grade:
        options, text = parse_statement(problem.statement)[1], without_special_tokens(output)
        verdicts = ["".join(groups) for groups in _VERDICTS.findall(text.replace("*", ""))]
        last_line = text.strip().rpartition("\n")[2]
        if len(re.findall(r"^[ *(]*[A-Z][.):]", text, re.MULTILINE)) > 1:  # it goes through the options
            last_line = ""
        for said in (*announced(text), *reversed(verdicts[-8:]), last_line[:1000]):
            if letter := _named_option(said, options):
                return Grade(letter == problem.reference, letter)
        return NO_ANSWER


def choice_problem(question: str, options: Sequence[str], right: int) -> Problem:
    if not 2 <= len(options) <= len(ascii_uppercase):
        raise InputError(f"a question needs 2 to 26 choices, not {len(options)}")
    lines = lettered(" ".join(option.split()) for option in options)
    return Problem(f"{question}\n{lines}", ascii_uppercase[right])


def parse_statement(statement: str) -> tuple[str, list[str]]:
    """The question and its options. A statement laid out in another way is all question."""
    question, found, rest = statement.strip().rpartition("\nA. ")
    return (question, re.split(r"\n[B-Z]\. ?", rest)) if found else (rest, [])


def _named_option(text: str, options: Sequence[str]) -> str | None:
    """The letter of the one option that a phrase names, by its letter or in full."""
    letters = ascii_uppercase[: len(options) or None]
    text = _MARKUP.sub("", text).strip()
    match = _LETTER.match(text)
    by_letter = match and not _ANOTHER_LETTER.match(text, match.end()) and match[match.lastindex or 0].upper()
    if by_letter and by_letter in letters and match and not text[match.end() :].strip(". "):
        return by_letter
    by_text = [
        letter for letter, option in zip(letters, options, strict=False) if _plain(option) == _plain(text)
    ]
    if len(by_text) == 1:  # which comes first, so that "E. coli" is not option E
        return by_text[0]
    return by_letter if by_letter and by_letter in letters else None


def _plain(text: str) -> str:
    return _MARKUP.sub("", text).strip(". ").casefold()

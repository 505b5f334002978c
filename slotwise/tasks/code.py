"""What the programming tasks share. A problem's reference is its tests, which run in the sandbox."""

import ast
import itertools
import re
import textwrap
import threading
import warnings
from dataclasses import dataclass

from slotwise.errors import InputError, require_at_least
from slotwise.tasks.answers import without_special_tokens
from slotwise.tasks.base import Grade, Task, Thoughts

FENCE = "```"
LONGEST_OUTPUT = 100_000  # characters that are searched for code

_PARSING = threading.Lock()  # graders run in threads, and warning filters are global
# Markdown's fence, or the tags that Code Llama and MBPP's few-shot prompt put around code.
_FENCE_LINE = re.compile(
    r"(?:(?<!`)`{3,}+|^~{3,}+) ?([\w+-]*+)(?: \w++=\S++)?(?=[ \t]*(?:$|</))|^`{3,}+(?= [A-Z])"
    r"|(?<!\S)\[(?:/?PYTHON|BEGIN|DONE)\](?!\S)",
    re.MULTILINE,
)
_CODE_START = re.compile(
    r"^(?:(?:async )?def \w+ ?\(|class \w+ ?[:(]|import \w|from [\w.]+ import |@\w)", re.M
)
# A line at the margin that starts like a sentence, a list item or a closing tag.
_PROSE = re.compile(
    r"(?:[A-Z][a-z']*[,!]? (?!in\b|is not\b|if\b)[\w`]|[A-Z][a-z]+:(?:$| \w+ \w)|\*\*|[-*] |\d+\. |</|`)"
)


@dataclass(frozen=True)
class CodeTask(Task):
    time_limit: int = 10  # CPU seconds for a program and all its tests
    memory_limit: int = 1024  # megabytes
    allow_unconfined: bool = False  # where the system cannot confine programs, run them all the same

    def __post_init__(self) -> None:
        require_at_least(1, self, "time_limit")
        require_at_least(64, self, "memory_limit")

    def first_thought(self, text: str) -> str:
        """All whole lines, with their indentation: one line says too little to be judged."""
        return (text.rpartition("\n")[0] or text).lstrip("\n").rstrip()

    def finished(self, statement: str, thoughts: Thoughts) -> bool:
        return sum(thought.count(FENCE) for thought in thoughts) >= 2

    def split(self, statement: str, text: str) -> Thoughts:
        """A fenced program, with a thought for its imports and one for each definition."""
        code = find_code(text).strip("\n")
        if not (tree := parse(code)) or not tree.body:
            return ()
        lines = code.split("\n")
        cuts = [
            before.end_lineno
            for before, node in itertools.pairwise(tree.body)
            if before.end_lineno != node.lineno and (_defines(before) or _defines(node))
        ]
        cuts = cuts[: self.max_thoughts - 1]
        thoughts = [
            "\n".join(lines[start:end]).strip() for start, end in itertools.pairwise([0, *cuts, None])
        ]
        thoughts[0] = f"{FENCE}python\n{thoughts[0]}"
        thoughts[-1] += f"\n{FENCE}"
        return tuple(thoughts)

    def check_grader(self) -> None:
        from slotwise.sandbox import obstacle

        if obstacle() and not self.allow_unconfined:
            raise InputError(
                f"{self.name} runs model-written code, which cannot be confined here: {obstacle()}. On a "
                "machine that holds nothing of value, add --task_kwargs '{allow_unconfined: true}'"
            )

    def run_tests(self, program: str, tests: str | None, answer: str) -> Grade:
        from slotwise.sandbox import obstacle, run_program

        self.check_grader()
        assert tests, "without tests, every program would pass"
        error = run_program([program, tests], self.time_limit, self.memory_limit, confined=not obstacle())
        return Grade(error is None, answer, {"error": error} if error else {})


def _defines(node: ast.stmt) -> bool:
    return isinstance(node, ast.FunctionDef | ast.ClassDef)


def parse(code: str) -> ast.Module | None:
    try:
        with _PARSING, warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def find_code(output: str, tests: str = "") -> str:
    """The program in a reply, or the body of a function; empty if it has neither.

    Of several blocks, the program is the last to define something that the tests call, with the imports and
    definitions of the others ahead of it.
    """
    text = without_special_tokens(output[:LONGEST_OUTPUT]).replace("\r\n", "\n").replace("\r", "\n")
    blocks = [block for block in _blocks(text) if block.strip()]
    called = set(re.findall(r"\b(\w++) ?[()]", tests))
    defining = [block for block in blocks if called & set(defined_names(block))]
    defining = defining or [block for block in blocks if defined_names(block)]
    if not defining:
        return next(iter(blocks), "")
    # A last attempt that was cut off does not undo a whole one.
    main = next(filter(parse, reversed(defining)), defining[-1])
    return "\n".join([*_helpers([block for block in blocks if block is not main], main), main])


def defined_names(code: str) -> list[str]:
    return re.findall(r"^(?:(?:async )?def +|class +|(?=\w+ ?= ?lambda))(\w+)", code, re.MULTILINE)


def _helpers(blocks: list[str], main: str) -> list[str]:
    """The imports and definitions of other blocks that the program needs."""
    helpers: list[str] = []
    mentioned, known = set(re.findall(r"\w+", main)), set(defined_names(main))
    for block in reversed(blocks):
        tree, lines = parse(block), block.split("\n")
        for node in reversed(tree.body[:100] if tree else []):
            if (names := _names(node) - known) & (mentioned | {"*"}):
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                helpers.insert(0, source := "\n".join(lines[first - 1 : node.end_lineno]))
                mentioned.update(re.findall(r"\w+", source))
                known |= names - {"*"}
    return helpers


def _names(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign) and not any(isinstance(part, ast.Call) for part in ast.walk(node)):
        return {target.id for target in node.targets if isinstance(target, ast.Name)}  # a constant
    return {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else set()


def _blocks(text: str) -> list[str]:
    """The fenced blocks of Python, of which the last may be unclosed, or else the text without its prose."""
    before, *rest = _FENCE_LINE.split(text)
    languages, pieces = rest[::2], rest[1::2]
    if not pieces or (not languages[0] and _is_code(before)):  # a completion, which may close a fence
        return [_without_prose(before)]
    if len(pieces) % 2:
        pieces[-1] = _without_stump(pieces[-1])
    fenced = zip(languages[::2], pieces[::2], strict=True)
    blocks = [piece for language, piece in fenced if (language or "py").lower().startswith("py")]
    # A block is indented as a whole inside a list. A bare body is indented again by its task.
    return [textwrap.dedent(block).strip("\n") for block in blocks]


def _without_stump(code: str) -> str:
    """A block that was never closed, without a last statement that the length limit cut in two."""
    starts = [line.start() for line in re.finditer(r"^[^\s)\]}]", code, re.MULTILINE)]
    whole = code[: starts[-1]] if starts else code
    return whole if not parse(code) and defined_names(whole) and parse(whole) else code


def _is_code(text: str) -> bool:
    returns = re.search(r"^[ \t]*+return\b(?! the \w)", text, re.MULTILINE)
    return bool(_CODE_START.search(text) or returns)


def _without_prose(text: str) -> str:
    if not _is_code(text):
        return ""
    if parse(text):
        return text
    first = text.lstrip("\n")
    if first.lstrip(" ").startswith(("def ", "import ", "from ")) and first[:2] != "  ":
        text = first.lstrip(" ")
    elif _PROSE.match(first) or re.match(r"<|#+ .*+\s++[A-Z]\w*+ \w", first):
        start = _CODE_START.search(text) or re.search(r"^[ \t]+\S", text, re.MULTILINE)
        text = text[start.start() :] if start else text
    return "\n".join(itertools.takewhile(lambda line: not _PROSE.match(line), text.split("\n")))

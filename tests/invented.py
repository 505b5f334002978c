"""One invented row for each task, in its data set's form."""

GSM8K_ROW = {
    "question": "Ann has 2 pens and buys 3. How many?",
    "answer": "She has 2+3 = <<2+3=5>>5 pens.\n#### 5",
}
MATH_ROW = {"problem": "Halve $1$.", "solution": r"Divide by $2$. We get $\boxed{\frac{1}{2}}$."}
MBPP_ROW = {
    "task_id": 700,
    "text": "Write a function to find a square root.",
    "code": "import math\r\ndef root(x):\r\n  return math.sqrt(x)",
    "test_list": ["assert root(4) == 2", "assert root(nine) == 3"],
    "test_setup_code": "nine = 9",
}
HUMANEVAL_ROW = {
    "task_id": "Invented/0",
    "prompt": 'import math\n\n\ndef one():\n    return 1\n\n\ndef root(x):\n    """The square root."""\n',
    "canonical_solution": "    y = math.sqrt(x)\n    return y\n",
    "test": "def check(candidate):\n    assert candidate(4) == 2 * one()\n",
    "entry_point": "root",
}
ARC_ROW = {
    "question": "Which is alive?",
    "choices": {"text": ["A rock", "E. coli", "it's ice", "a cloud", "sand"], "label": list("12345")},
    "answerKey": "2",
}
GPQA_ROW = {
    "Pre-Revision Question": "An earlier wording?",
    "Question": "Which of these has two rings?\n",
    "Correct Answer": " bicyclo[2.2.1]heptane\n",
    "Incorrect Answer 1": "hexane",
    "Incorrect Answer 2": "cyclohexane",
    "Incorrect Answer 3": "methane",
}
TRIP_ROW = {
    "prompt_0shot": (
        "You plan to visit 3 European cities for 7 days in total. You only take direct flights to commute "
        "between cities. You want to spend 3 days in Oslo. You plan to stay in Riga for 2 days. You would "
        "like to visit Rome for 4 days.\n\nHere are the cities that have direct flights:\n"
        "Oslo and Riga, from Riga to Rome.\n\nFind a trip plan."
    ),
    "cities": "Oslo**Riga**Rome",
}


def others(task, count):
    """Rows of other problems. The tasks that generate their own have none."""
    row = ROWS[task]
    if task in ("game24", "sudoku", "trip_planning"):
        return []
    if task == "humaneval":
        return [row | {"prompt": f"{row['prompt']}    # {n}\n"} for n in range(count)]
    column = next(name for name in ("question", "Question", "problem", "text") if name in row)
    return [
        row | {column: f"{n}. {row[column]}"} | ({"task_id": 701 + n} if task == "mbpp" else {})
        for n in range(count)
    ]


ROWS = {
    "game24": {"Puzzles": "3 3 8 8"},
    "sudoku": {"input": "1000\n0002\n4003\n0000"},
    "trip_planning": TRIP_ROW,
    "gsm8k": GSM8K_ROW,
    "math500": MATH_ROW,
    "mbpp": MBPP_ROW,
    "humaneval": HUMANEVAL_ROW,
    "arc_challenge": ARC_ROW,
    "gpqa_diamond": GPQA_ROW,
}

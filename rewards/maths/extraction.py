"""Find the final answer in a worked solution."""

import re

_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s{0,9}\{)|\\.|[{}]", re.DOTALL)
_FILLED = re.compile(r"\s*[^\s}]")
_BARE_BOX = re.compile(r"\\boxed +([^\s${}]+)")
_ANNOUNCEMENT = re.compile(r"the (?:final )?answer is[\s:]*", re.IGNORECASE)
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+)?")
_MATHS = re.compile(r"\$+([^$]+)\$|\\\((.{1,999}?)\\\)|\\\[(.{1,999}?)\\\]")


def final_answer(text: str) -> str | None:
    """The last box, else what follows "The answer is", else the last number."""
    if box := last_box(text):
        return box
    *before, announced = _ANNOUNCEMENT.split(text)
    if before and (answer := _announced(announced)):
        return answer
    numbers = _NUMBER.findall(text)
    return numbers[-1] if numbers else None


def last_box(text: str) -> str | None:
    """The content of the last complete box."""
    found = None
    opened: list[int | None] = []  # for each open brace, where its content starts if it is a box's
    for mark in _BOX_OR_BRACE.finditer(text):
        if mark["box"] or mark[0] == "{":
            opened.append(mark.end() if mark["box"] else None)
        elif mark[0] == "}" and opened and (start := opened.pop()) is not None:
            found = (start, mark.start()) if _FILLED.match(text, start) else found  # prompts show an empty box
    if found:
        return text[slice(*found)].strip()
    bare = _BARE_BOX.findall(text)  # MATH has a few, as \boxed 5
    return bare[-1].rstrip(".") if bare else None


def _announced(rest: str) -> str:
    sentence = re.split(r"\n|\.(?:\s|$)", rest, maxsplit=1)[0].strip("* ")
    if maths := _MATHS.match(sentence):
        return next(filter(None, maths.groups())).strip()
    if re.search(r"(?<![\\{A-Za-z])[A-Za-z]{3}", sentence) and (number := _NUMBER.search(sentence)):  # 18 dollars a day
        return number[0]
    return sentence.removeprefix("$")

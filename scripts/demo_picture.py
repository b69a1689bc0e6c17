"""Draw the output of scripts/demo as a terminal in SVG.

usage: scripts/demo | python3 scripts/demo_picture.py >docs/demo.svg
"""

import sys
from html import escape

FONT_SIZE, CHARACTER_WIDTH, LINE_HEIGHT, MARGIN = 13, 7.9, 17, 16
COLUMNS = 110
BACKGROUND, PLAIN, DIM, HEADING, SUCCESS = "#16191d", "#d8dde3", "#8b949e", "#79b8ff", "#7ee287"
LAST_WORDS = "The cluster is back with its data."


def shown_lines(output: str) -> list[str]:
    """From the first heading to the verdict. Of each step, only its heading, its result and its time."""
    start, end = output.find("== "), output.find(LAST_WORDS)
    if not 0 <= start < end:
        sys.exit("This is not the output of a demo that has succeeded.")
    lines = ["$ scripts/demo"]
    for step in output[start:end].strip().split("\n\n== "):
        heading, *body, time = step.removeprefix("== ").splitlines()
        result = body[-1:] if ": agent " in heading else body
        lines += [f"== {heading}", *result, time]
    return [*lines, "", output[end:].splitlines()[0]]


def colour_of(line: str) -> str:
    if line.startswith("== "):
        return HEADING
    if line.startswith(LAST_WORDS):
        return SUCCESS
    return DIM if line.lstrip().startswith("took ") else PLAIN


def picture(lines: list[str]) -> str:
    rows = [(line[at : at + COLUMNS], colour_of(line)) for line in lines for at in range(0, len(line) or 1, COLUMNS)]
    width = round(max(len(text) for text, _ in rows) * CHARACTER_WIDTH) + 2 * MARGIN
    height = len(rows) * LINE_HEIGHT + 2 * MARGIN
    texts = [
        f'<text x="{MARGIN}" y="{MARGIN + FONT_SIZE + number * LINE_HEIGHT}" fill="{colour}" xml:space="preserve">'
        f"{escape(text, quote=False)}</text>\n"
        for number, (text, colour) in enumerate(rows)
        if text
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        f' font-family="monospace" font-size="{FONT_SIZE}">\n'
        f'<rect width="{width}" height="{height}" rx="6" fill="{BACKGROUND}"/>\n{"".join(texts)}</svg>\n'
    )


if __name__ == "__main__":
    sys.stdout.write(picture(shown_lines(sys.stdin.read())))

"""The commands and snippets of the pages that a newcomer follows from top to bottom."""

import re
from dataclasses import dataclass

from tests.processes import ROOT

PAGES = ("README.md", "docs/getting-started.md")
# These install packages or run the test suite, so tests/real/test_manual.py runs them.
# tests/test_walkthrough.py runs all the others.
SETUP = {
    "make demo",
    "make test",
    "python3 -m venv .venv",
    ". .venv/bin/activate",
    "pip install .",
    "pip install openai anthropic",
}


@dataclass
class Step:
    language: str
    code: str
    shown_output: str = ""

    @property
    def is_setup(self):
        return self.language == "sh" and self.code in SETUP


def steps(text):
    """Each shell command and each other block. A text block is the output of the step before."""
    found = []
    for language, block in re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
        if language == "text":
            found[-1].shown_output += block
        elif language == "sh":
            lines = block.replace("\\\n", " ").splitlines()
            commands = (re.sub(r"(^|\s)#\s.*", "", line).strip() for line in lines)
            found += [Step("sh", command) for command in commands if command]
        else:
            found.append(Step(language, block))
    return found


def read(page):
    return (ROOT / page).read_text()

"""Text for real servers, of a known length in tokens without running a tokenizer.

Each word is a space and three letters: one token for nearly every tokenizer, and four bytes,
which is one token for the simulated servers too.
"""

from collections.abc import Sequence
from hashlib import shake_128

WORDS = tuple(
    """
    the and for are but not you all any can had her was one our out day get has him his how man new
    now old see two way who boy did its let put say she too use act add age air arm art ask bad bag
    bed big bit box bus buy car cat cup cut dog dry ear eat egg end eye far few fit fly fun gas hat
    hit hot ice job key law lay leg lie lot low map may mix net off oil own pay pen per red run sea
    set sit six sky son sum sun tax tea ten top try war web wet why win yes yet
    """.split()  # noqa: SIM905
)


class Writer:
    def __init__(self, seed: int, words: Sequence[str] = WORDS) -> None:
        self._seed = seed
        # For each letter's place, a table from a random byte to that letter of its word.
        self._letters = [bytes(ord(words[n % len(words)][i]) for n in range(256)) for i in range(3)]

    def text(self, name: object, tokens: int) -> str:
        """The same name gives the same text, and a shorter one is a prefix of a longer."""
        draws = shake_128(repr((self._seed, name)).encode()).digest(tokens)
        text = bytearray(b" " * (4 * tokens))
        for place, table in enumerate(self._letters, 1):
            text[place::4] = draws.translate(table)
        return text.decode()

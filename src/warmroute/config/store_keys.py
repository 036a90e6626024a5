"""The keys with which replicas encrypt what they tell each other. No message quotes one."""

from collections.abc import Sequence

VARIABLE = "WARMROUTE_STORE_KEYS"
# In place of a key, it stands for no encryption. A running group needs it to take up its first key.
NO_KEY = "none"
# A reader of the channel can try keys at leisure. As hexadecimal digits, this is 128 bits.
SHORTEST_KEY_CHARS = 32
KEY_NEEDED = (
    "--store needs a key, or whoever can reach the store could drain servers and test guesses at"
    " prompts. Make one with `openssl rand -hex 32`, and give it to every replica in"
    f' --store-key-file or {VARIABLE}. To do without, give the word "{NO_KEY}".'
)


def from_lines(lines: Sequence[str]) -> tuple[str, ...]:
    """Raises ValueError."""
    keys = tuple(NO_KEY if line.lower() == NO_KEY else line for line in lines)
    for number, key in enumerate(keys, 1):
        if key != NO_KEY and len(key) < SHORTEST_KEY_CHARS:
            raise ValueError(
                f"key {number} has fewer than {SHORTEST_KEY_CHARS} characters."
                " Make one with: openssl rand -hex 32"
            )
        # A comment or a title would be a key that anyone can guess.
        if " " in key or key.startswith("#"):
            raise ValueError(f"key {number} has a space or a #. Write only keys, one on each line.")
    return keys


def warnings(keys: Sequence[str], has_store: bool) -> list[str]:
    if not has_store:
        return ["store keys have no effect without --store"] if keys else []
    risk = "messages in the store are not encrypted, so its readers can test guesses at prompts"
    if keys[0] == NO_KEY:
        return [f'{risk}: the first store key is "{NO_KEY}"']
    if NO_KEY in keys:
        return [f'messages that are not encrypted are still accepted: a store key is "{NO_KEY}"']
    return []

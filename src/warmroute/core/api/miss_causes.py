"""Why a session's turns miss the cache of their own server, although it has room for them."""

from enum import StrEnum


class MissCause(StrEnum):
    """The values are those of `miss_cause` in the access log."""

    SYSTEM_MESSAGES = "system_messages"
    BILLING_BLOCK = "billing_block"
    INSTRUCTIONS = "instructions"
    UNKNOWN = "unknown"

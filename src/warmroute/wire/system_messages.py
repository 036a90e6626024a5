"""The two kinds of system text in the Messages API that can defeat an engine's prefix cache.

A billing block opens the system prompt, and may differ in each request. vLLM leaves it out, and
SGLang renders it. A system message in mid-conversation is moved to the front by vLLM, if the chat
template takes none elsewhere, so that each new one changes the prompt's start.
"""

from typing import Any

from xxhash import xxh3_64_intdigest

_BILLING_HEADER = "x-anthropic-billing-header"
# Any other field, such as `clear_at`, would lose its meaning in a user's message.
_PLAIN_FIELDS = frozenset({"role", "content", "cache_control"})


def is_billing(block: object) -> bool:
    text = block.get("text") if type(block) is dict else None
    return type(text) is str and text.startswith(_BILLING_HEADER)


def without_billing(content: object) -> object:
    return [each for each in content if not is_billing(each)] if type(content) is list else content


def billing_hash(system: object) -> int:
    """0 if the system prompt has no billing block."""
    block = next(filter(is_billing, system), None) if type(system) is list else None
    return xxh3_64_intdigest(block["text"].encode("utf-8", "surrogatepass")) if block else 0


def has_late(messages: object) -> bool:
    """Whether a system message follows some other message."""
    if type(messages) is not list:
        return False
    roles = [each.get("role") if type(each) is dict else None for each in messages]
    leading = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    return "system" in roles[leading:]


def inlined(messages: list[Any]) -> list[Any]:
    """With each late system message's text at the end of the user's or tool's message before it.

    SGLang does the same, with the same tag. It edits those messages in place.
    """
    kept: list[Any] = []
    has_begun = False
    for message in messages:
        is_system = type(message) is dict and message.get("role") == "system"
        has_begun = has_begun or not is_system
        text = _plain_text(message) if is_system and has_begun else None
        if text is None:
            kept.append(message)
        elif text:
            note, before = f"<system>{text}</system>", kept[-1]
            if not (
                type(before) is dict and before.get("role") == "user" and _append(before, note)
            ):
                kept.append({"role": "user", "content": note})
    return kept


def _plain_text(message: dict[str, Any]) -> str | None:
    """None if the message has more than text, such as a change of tools."""
    content = message.get("content")
    blocks = without_billing([{"text": content}] if type(content) is str else content)
    if type(blocks) is not list or not _PLAIN_FIELDS.issuperset(message):
        return None
    texts = [block.get("text") if type(block) is dict else None for block in blocks]
    strings = [text for text in texts if type(text) is str]
    return "\n".join(strings) if len(strings) == len(texts) else None


def _append(holder: dict[str, Any], note: str) -> bool:
    """To a message or a tool's result. False if its content is malformed."""
    content = holder.get("content") or ""
    if type(content) is str:
        holder["content"] = f"{content}\n\n{note}" if content else note
    elif type(content) is not list:
        return False
    elif type(content[-1]) is dict and content[-1].get("type") == "tool_result":
        # Text beside a result would be a new user turn, at which templates drop earlier reasoning.
        return _append(content[-1], note)
    else:
        content.append({"type": "text", "text": note})
    return True

"""What tells one conversation from another, and stays the same from turn to turn."""

import re
from typing import Any

from xxhash import xxh3_64_intdigest

from warmroute.core import Request
from warmroute.core.api.request import Prompt
from warmroute.wire import body, prompts
from warmroute.wire.body import Body

# Where the model's turn begins in a text prompt: ChatML, Llama 3 and 4, Phi, DeepSeek, Gemma,
# gpt-oss, Mistral, Alpaca, and plain transcripts.
_MODEL_TURN = re.compile(
    r"<\|im_start\|>assistant|header_(?:id|start)\|>assistant|<\|assistant\|>"
    r"|<\uff5cAssistant\uff5c>|<start_of_turn>model|<\|start\|>assistant|\[/INST\]"
    r"|\n### (?:Response|Assistant):|\n(?:Assistant|assistant|AI):|\sASSISTANT:"
)


def key(request: Request, data: Body, max_depth: int) -> int:
    """A hash of its session, or else of all that comes before the model's first answer.

    A prompt without turns is hashed whole. Any fixed length of it could be a system prompt that
    all conversations share, and they would then all get one key.
    """
    if request.session:
        # Without the team's name, so that a teams file moves no conversation to another version.
        return xxh3_64_intdigest(request.root_session.removeprefix(f"{request.team}:").encode())
    if not request.prompts:
        return xxh3_64_intdigest(request.id.encode())
    digest = 0
    for part in _opening(body.parse(data, max_depth)) or request.prompts[0]:
        digest = xxh3_64_intdigest(part if isinstance(part, bytes) else part.digest, digest)
    return digest


def _opening(fields: dict[str, Any]) -> Prompt:
    """Empty if the prompt has no turns. Tools are left out, since agents add some as they go."""
    if type(turns := fields.get("messages")) is list:
        return prompts.messages({"system": fields.get("system"), "messages": _unanswered(turns)})[0]
    if (given := fields.get("input")) and _has_turns(given):
        first = _unanswered(given) if type(given) is list else given
        return prompts.responses({"instructions": fields.get("instructions"), "input": first})[0]
    if type(text := fields.get("prompt")) is str and (turn := _MODEL_TURN.search(text)):
        return prompts.completions({"prompt": text[: turn.start()]})[0]
    return ()


def _has_turns(given: object) -> bool:
    """False for a batch of texts or token ids in an embedding request."""
    return type(given) is str or (type(given) is list and type(given[0]) is dict)


def _unanswered(turns: list[Any]) -> list[Any]:
    """Up to the first reply or tool call. A greeting before the user has spoken is no reply."""
    asked = False
    for index, turn in enumerate(turns):
        role = turn.get("role") if type(turn) is dict else None
        if asked and role != "user":
            return turns[:index]
        asked = asked or role == "user"
    return turns

"""A parser switches on the reading of some routes' bodies. Each route's record names its parser."""

from warmroute.core import Plugin


class Parser(Plugin):
    kind = "parser"


class OpenAi(Parser, type="openai-parser"):
    """Read completions, chat, responses, embeddings and tokenize requests."""


class Anthropic(Parser, type="anthropic-parser"):
    """Read Anthropic messages requests."""


class VllmHttp(Parser, type="vllmhttp-parser"):
    """Read vLLM's token-level generate requests."""


class SglangHttp(Parser, type="sglanghttp-parser"):
    """Read SGLang's native generate requests."""


class Passthrough(Parser, type="passthrough-parser"):
    """Read nothing. Alone, it routes without regard to model or prompt."""

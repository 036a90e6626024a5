"""Each parser names the APIs whose bodies are read. A body that none reads is routed unread."""

from typing import ClassVar

from warmroute.core import Plugin


class Parser(Plugin):
    kind = "parser"
    apis: ClassVar[frozenset[str]] = frozenset()


class OpenAi(Parser, type="openai-parser"):
    """Read completions, chat, responses, embeddings and tokenize requests."""

    apis = frozenset({"completions", "chat", "responses", "embeddings", "tokenize"})


class Anthropic(Parser, type="anthropic-parser"):
    """Read Anthropic messages requests."""

    apis = frozenset({"messages"})


class VllmHttp(Parser, type="vllmhttp-parser"):
    """Read vLLM's token-level generate requests."""

    apis = frozenset({"generate"})


class Passthrough(Parser, type="passthrough-parser"):
    """Read nothing. Alone, it routes without regard to model or prompt."""

"""Filters on the role label. They differ only in the roles that they keep."""

from collections.abc import Sequence
from typing import ClassVar

from warmroute.core import Cycle, Endpoint, Filter
from warmroute.core.fleet.pools import ROLE_LABEL


class Role(Filter):
    roles: ClassVar[frozenset[str | None]]

    def filter(self, cycle: Cycle, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return self.among(endpoints)

    @classmethod
    def among(cls, endpoints: Sequence[Endpoint]) -> list[Endpoint]:
        """For llm-d's other plugins, which must agree with its filters."""
        return [e for e in endpoints if e.labels.get(ROLE_LABEL) in cls.roles]


class Decode(Role, type="decode-filter"):
    """Keep servers whose llm-d.ai/role label includes decoding, and those without the label."""

    roles = frozenset({"decode", "prefill-decode", "both", "encode-prefill-decode", None})


class Prefill(Role, type="prefill-filter"):
    """Keep servers whose llm-d.ai/role label includes prefill."""

    roles = frozenset(
        {"prefill", "encode-prefill", "prefill-decode", "both", "encode-prefill-decode"}
    )


class Encode(Role, type="encode-filter"):
    """Keep servers whose llm-d.ai/role label includes encoding."""

    roles = frozenset({"encode", "encode-prefill", "encode-prefill-decode"})

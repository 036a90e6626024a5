"""Other routers' rules for sessions, as plugins. Importing this package registers them."""

from benchmarks.agents.rivals.pin import SessionPin
from benchmarks.agents.rivals.progress_ttl import ProgressTtl
from benchmarks.agents.rivals.thunder_agent import ThunderAgent

__all__ = ["ProgressTtl", "SessionPin", "ThunderAgent"]

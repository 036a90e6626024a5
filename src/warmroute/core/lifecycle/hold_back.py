"""How long a stream is kept from the client, so that a failure can still be retried unseen."""

from warmroute.core.fleet.health import TRIAL_EVENTS

# Tokens can come without text, as special tokens and the names of tool calls do. No API has
# more events than this before its first token.
MAX_OPENING_EVENTS = 6


def may_show(events: int, has_text: bool, on_trial: bool) -> bool:
    """From the first token on, or from a few events later if the server is on trial."""
    if on_trial and events < TRIAL_EVENTS:
        return False
    return has_text or events > MAX_OPENING_EVENTS

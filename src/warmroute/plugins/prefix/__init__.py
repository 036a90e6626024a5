"""Which prompts each server has cached: both indexes, and the plugins that keep them."""

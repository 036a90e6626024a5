"""Plugins that only carry settings, which the live router reads."""

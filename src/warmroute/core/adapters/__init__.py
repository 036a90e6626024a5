"""Decides which servers have which LoRA adapters. `controller.py` describes the interface."""

from warmroute.core.adapters.catalog import Entry
from warmroute.core.adapters.controller import Controller
from warmroute.core.adapters.servers import Action, Command, Result
from warmroute.core.adapters.status import AdapterStatus, Counters, VersionStatus

__all__ = [
    "Action",
    "AdapterStatus",
    "Command",
    "Controller",
    "Counters",
    "Entry",
    "Result",
    "VersionStatus",
]

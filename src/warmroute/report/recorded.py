"""Shows what a report recorded of its flags and of the files that it read."""

from typing import Any

from warmroute.report import words

# What a report calls the engine whose speeds come from a recording.
ENGINE_NAME = "as recorded"


def flags(report: dict[str, Any]) -> dict[str, str]:
    return {flag: words.setting(value) for flag, value in report["flags"].items()}


def files(report: dict[str, Any]) -> dict[str, str]:
    """How each was read."""
    return {
        f"File {name}": words.setting(
            {
                k.replace("_", " "): v
                for k, v in read.items()
                if k != "notes" and v not in (None, {})
            }
        )
        for name, read in report.get("inputs", {}).items()
    }


def notes_on_files(report: dict[str, Any]) -> list[str]:
    """Such as the rows that were skipped."""
    inputs = report.get("inputs", {})
    return [f"{name}: {note}" for name, read in inputs.items() for note in read["notes"]]

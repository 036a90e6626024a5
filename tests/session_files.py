"""Writes agents' sessions in the published format, small enough for a test."""

import json

BLOCK_TOKENS = 64


def write_sessions(folder, turn_counts, *, shared, opening, result, answer, pause):
    """One file for each count. Sizes are in tokens, and the pause is in seconds."""
    folder.mkdir()
    for number, count in enumerate(turn_counts):
        sizes = [shared + opening + turn * (answer + result) for turn in range(count)]
        requests = [
            {"in": size, "out": answer, "hash_ids": list(range(size // BLOCK_TOKENS))}
            | {"think_time": pause if turn else 0}
            for turn, size in enumerate(sizes)
        ]
        session = {"block_size": BLOCK_TOKENS, "hash_id_scope": "local", "system_tokens": shared}
        (folder / f"{number}.json").write_text(json.dumps(session | {"requests": requests}))
    return folder

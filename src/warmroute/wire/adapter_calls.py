"""The calls that load and unload a LoRA adapter, and what an engine's answers to them mean."""

import json

from warmroute.core import Endpoint
from warmroute.core.adapters import Action, Result
from warmroute.wire.engines import dialect_at
from warmroute.wire.engines.dialect import AdapterRoutes

# SGLang's errors go on to list every loaded adapter.
MAX_ERROR_CHARS = 300


def call(routes: AdapterRoutes, action: Action, name: str, path: str) -> tuple[bytes, bytes]:
    """The path and the body to POST."""
    fields = {"lora_name": name}
    if action is Action.LOAD:
        return routes.load, json.dumps(fields | {"lora_path": path}).encode()
    return routes.unload, json.dumps(fields).encode()


def says_not_loaded(endpoint: Endpoint, body: bytes | bytearray) -> bool:
    """Whether an error with another status means what vLLM's 404 does."""
    routes = dialect_at(endpoint).adapters
    return bool(routes and routes.not_loaded and routes.not_loaded in body)


def judge(routes: AdapterRoutes, action: Action, status: int, body: bytes) -> tuple[Result, str]:
    """The result, and for a failure its cause."""
    said, declined = _read(body)
    as_wanted = routes.name_in_use if action is Action.LOAD else routes.name_unknown
    if (status == 200 and not declined) or (status in (400, 404) and as_wanted.search(said)):
        return Result.DONE, ""
    if status in (401, 403):
        hint = "set WARMROUTE_BACKEND_KEY or --backend-key-file"
        return Result.UNSUPPORTED, f"it answered {status}; {hint}"
    lacks_route = status in (404, 405) and said in ("", "Not Found")
    if lacks_route or routes.switched_off.search(said):
        return Result.UNSUPPORTED, routes.how_to_enable
    said = "".join(c if c.isprintable() else " " for c in said[:MAX_ERROR_CHARS])
    # vLLM's 500 is about the adapter. Other statuses come from something in front of the engine.
    result = Result.BAD_ADAPTER if status in (200, 400, 404, 500) else Result.UNREACHABLE
    return result, said or f"it answered {status}"


def _read(body: bytes) -> tuple[str, bool]:
    """The engine's own error message, and whether it says that the call did not succeed."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):  # vLLM's success is plain text.
        return "", False
    match fields:
        case {"success": False}:
            return str(fields.get("error_message") or ""), True
        case {"error": {"message": str(message)}} | {"object": "error", "message": str(message)}:
            return message, True
    return "", False

"""A serving certificate from a folder, as Kubernetes mounts one."""

import ssl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def load(chain: Path, key: Path, protocols: Sequence[str]) -> ssl.SSLContext:
    """Raises OSError."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(chain, key, password="")
    context.set_alpn_protocols(protocols)
    return context


def renewing(folder: Path, protocols: Sequence[str]) -> ssl.SSLContext:
    """Each connection gets the certificate that is there at the time. Raises ValueError."""
    chain, key = folder / "tls.crt", folder / "tls.key"

    def contents() -> bytes:
        return chain.read_bytes() + key.read_bytes()

    try:
        seen, current = contents(), load(chain, key, protocols)
    except OSError as error:
        raise ValueError(f"cannot load tls.crt and tls.key from {folder}: {error}") from None

    def renew(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        nonlocal seen, current
        with suppress(OSError):  # Perhaps half written; the old one serves meanwhile.
            if (now := contents()) != seen:
                seen, current = now, load(chain, key, protocols)
        connection.context = current

    current.sni_callback = renew
    return current

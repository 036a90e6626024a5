"""A serving certificate from a folder, as Kubernetes mounts one."""

import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

VERSIONS = {"VersionTLS12": ssl.TLSVersion.TLSv1_2, "VersionTLS13": ssl.TLSVersion.TLSv1_3}
# Neither Go nor Python lets a server choose among these.
TLS13_SUITES = ("TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256")
_SUITE = re.compile(
    r"TLS_ECDHE_(RSA|ECDSA)_WITH_"
    r"(AES_128_GCM_SHA256|AES_256_GCM_SHA384|AES_128_CBC_SHA|AES_256_CBC_SHA|CHACHA20_POLY1305)"
    r"(?:(?<=1305)_SHA256)?"
)


class Rules(NamedTuple):
    """What a client must offer."""

    min_version: ssl.TLSVersion = ssl.TLSVersion.TLSv1_2
    # By OpenSSL's names, for TLS 1.2. Without any, Python's defaults apply.
    ciphers: Sequence[str] = ()
    # If set, a client needs a certificate that one of these has signed.
    client_ca_file: Path | None = None


DEFAULT_RULES = Rules()


def cipher_named(suite: str) -> str:
    """OpenSSL's name for a suite that Go names as IANA does. Raises ValueError."""
    if not (parts := _SUITE.fullmatch(suite)):
        example = "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
        raise ValueError(f'"{suite}" is not a supported suite, such as {example}')
    cipher = parts[2].replace("AES_", "AES").replace("_CBC", "").replace("_", "-")
    return f"ECDHE-{parts[1]}-{cipher}"


def load(
    chain: Path, key: Path, protocols: Sequence[str], rules: Rules = DEFAULT_RULES
) -> ssl.SSLContext:
    """Raises OSError."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(chain, key, password="")
    context.set_alpn_protocols(protocols)
    context.minimum_version = rules.min_version
    if rules.ciphers:
        context.set_ciphers(":".join(rules.ciphers))
    if rules.client_ca_file:
        context.load_verify_locations(rules.client_ca_file)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def renewing(
    folder: Path, protocols: Sequence[str], rules: Rules = DEFAULT_RULES
) -> ssl.SSLContext:
    """Each connection gets the certificate that is there at the time. Raises ValueError."""
    chain, key = folder / "tls.crt", folder / "tls.key"

    def contents() -> bytes:
        return chain.read_bytes() + key.read_bytes()

    try:
        seen, current = contents(), load(chain, key, protocols, rules)
    except OSError as error:
        also = f", or {rules.client_ca_file}" if rules.client_ca_file else ""
        raise ValueError(f"cannot load tls.crt and tls.key from {folder}{also}: {error}") from None

    def renew(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        nonlocal seen, current
        with suppress(OSError):  # Perhaps half written; the old one serves meanwhile.
            if (now := contents()) != seen:
                seen, current = now, load(chain, key, protocols, rules)
        connection.context = current

    current.sni_callback = renew
    return current

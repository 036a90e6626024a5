"""The picker's certificate when it is given none. Gateways do not verify it."""

import datetime
import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from warmroute.net import tls


def context(protocols: Sequence[str], rules: tls.Rules = tls.DEFAULT_RULES) -> ssl.SSLContext:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "warmroute")])
    day = datetime.timedelta(days=1)
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - day, now + 3650 * day
    ).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    with _as_path(certificate.public_bytes(pem)) as chain, _as_path(secret) as private:
        return tls.load(chain, private, protocols, rules)


@contextmanager
def _as_path(data: bytes) -> Iterator[Path]:
    """The ssl module reads only paths, and a container may have nowhere to write."""
    readable, writable = os.pipe()
    os.write(writable, data)
    os.close(writable)
    try:
        yield Path(f"/dev/fd/{readable}")
    finally:
        os.close(readable)

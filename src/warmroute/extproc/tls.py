"""The picker's certificate: from a folder, read again at each connection, or else made up."""

import datetime
import ssl
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def credentials(folder: Path | None) -> Any:
    """Raises ValueError."""
    if folder is None:
        return grpc.ssl_server_credentials([_self_signed()])
    try:
        current = _read(folder)
    except OSError as error:
        raise ValueError(f"cannot load tls.crt and tls.key from {folder}: {error}") from None

    def renewed() -> Any:
        nonlocal current
        try:
            before, current = current, _read(folder)
        except OSError:  # Perhaps half written; the old one serves meanwhile.
            return None
        return grpc.ssl_server_certificate_configuration([current]) if current != before else None

    first = grpc.ssl_server_certificate_configuration([current])
    return grpc.dynamic_ssl_server_credentials(first, renewed)


def _read(folder: Path) -> tuple[bytes, bytes]:
    key, chain = folder / "tls.key", folder / "tls.crt"
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    return key.read_bytes(), chain.read_bytes()


def _self_signed() -> tuple[bytes, bytes]:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "warmroute")])
    day = datetime.timedelta(days=1)
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - day, now + 3650 * day
    ).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, plain
    ), certificate.public_bytes(pem)

"""How to reach a page that each server has."""

from typing import Literal

from pydantic import Field

from warmroute.core import Parameters


class Page(Parameters):
    scheme: Literal["http", "https"] | None = Field(
        None, description="By default, that of the endpoint."
    )
    port: int | None = Field(None, ge=1, le=65535, description="By default, the endpoint's.")
    insecure_skip_verify: bool = Field(False, description="Accept any certificate.")
    ca_cert_path: str = Field("", description="Certificates to trust.")
    client_cert_path: str = Field("", description="A certificate to present.")
    client_key_path: str = Field("", description="Its key.")

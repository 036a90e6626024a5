"""The flags that find servers by DNS or in Kubernetes, for `serve`, `epp` and `sidecar`."""

import os
import re
from typing import Any

import click

from warmroute.cli import common
from warmroute.cli.common import Failed
from warmroute.config.pool import OLDER_GROUP, POOL_GROUP, Pool, Selection

options = common.together(
    click.option(
        "--endpoints-dns",
        multiple=True,
        metavar="NAME:PORT...",
        help="A DNS name. Each of its addresses is a model server.",
    ),
    click.option(
        "--pool-name",
        default="",
        show_default=False,
        help="Find servers through this Kubernetes InferencePool.",
    ),
    click.option(
        "--endpoint-selector",
        default="",
        show_default=False,
        help="Find servers as pods with these labels, such as app=vllm.",
    ),
    click.option(
        "--endpoint-target-ports",
        multiple=True,
        metavar="PORT...",
        help="The ports of the pods that --endpoint-selector finds.",
    ),
    click.option(
        "--pool-namespace",
        default="",
        show_default=False,
        help="The namespace of the pods. By default $NAMESPACE, or else this process's own.",
    ),
    click.option(
        "--pool-group",
        type=click.Choice([POOL_GROUP, OLDER_GROUP]),
        default=POOL_GROUP,
        help="The pool's API group.",
    ),
)


def read_pool(given: dict[str, Any], has_file_discovery: bool = False) -> Pool | None:
    """Takes the pool's flags out of `given`, and checks the names for DNS."""
    for address in given["endpoints_dns"]:
        name, _, port = address.rpartition(":")
        if not (re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", name, re.ASCII) and _is_port(port)):
            raise Failed(f'--endpoints-dns: "{address}" should be like vllm.default.svc:8000')
    name, selector, group = map(given.pop, ("pool_name", "endpoint_selector", "pool_group"))
    namespace = given.pop("pool_namespace")
    ports = [
        port.strip() for each in given.pop("endpoint_target_ports") for port in each.split(",")
    ]
    if name and selector:
        raise click.UsageError("Give --pool-name or --endpoint-selector, not both.")
    if bool(selector) != bool(ports):
        raise click.UsageError("--endpoint-selector and --endpoint-target-ports go together.")
    if not all(map(_is_port, ports)) or len(set(ports)) < len(ports):
        raise Failed("--endpoint-target-ports should be different ports, such as 8000,8001")
    if not (name or selector):
        common.show_warnings(["--pool-namespace has no effect without a pool"] * bool(namespace))
        return None
    namespace = namespace or os.environ.get("NAMESPACE", "")
    if name and has_file_discovery:
        common.show_warnings(["with the config's file-discovery, --pool-name only labels metrics"])
        return Pool(namespace, name, group, is_watched=False)
    common.require("lightkube", "kubernetes")
    selection = Selection(selector, tuple(map(int, ports))) if selector else None
    return Pool(namespace, name, group, selection)


def _is_port(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,5}", text)) and 0 < int(text) < 65536

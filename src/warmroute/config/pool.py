"""What Kubernetes objects mean: a pool's selector and ports, its pods, and its objectives."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from warmroute.config import endpoints, objectives
from warmroute.config.document import ConfigError
from warmroute.core import Endpoint
from warmroute.core.admission.objectives import Objectives, merge

log = logging.getLogger(__name__)

POOL_GROUP, OLDER_GROUP = "inference.networking.k8s.io", "inference.networking.x-k8s.io"
_HOST_LABEL = "kubernetes.io/hostname"
_ACTIVE_PORTS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")

Object = Mapping[str, Any]


class Selection(NamedTuple):
    # In Kubernetes' syntax, such as app=vllm,tier in (a,b).
    selector: str
    ports: tuple[int, ...]


class Pool(NamedTuple):
    """An InferencePool by its name, or else pods by a selection."""

    namespace: str
    name: str = ""
    group: str = POOL_GROUP
    selection: Selection | None = None
    # False for a sidecar, which needs only the pods.
    with_objectives: bool = True
    # False if a file lists the servers, and the name only labels metrics.
    is_watched: bool = True


def selection_of(pool: Object) -> Selection:
    spec = pool["spec"]
    if "targetPortNumber" in spec:  # v1alpha2
        labels, ports = spec["selector"], [spec["targetPortNumber"]]
    else:
        labels, ports = spec["selector"]["matchLabels"], [p["number"] for p in spec["targetPorts"]]
    return Selection(",".join(f"{key}={value}" for key, value in labels.items()), tuple(ports))


def endpoints_of(pod: Object, ports: Sequence[int]) -> list[Endpoint]:
    """None unless it is ready, has an address, and is not terminating."""
    meta, spec, status = (pod.get(key) or {} for key in ("metadata", "spec", "status"))
    states = {each.get("type"): each.get("status") for each in status.get("conditions") or ()}
    if states.get("Ready") != "True" or meta.get("deletionTimestamp") or not status.get("podIP"):
        return []
    notes = meta.get("annotations") or {}
    active = next((notes[key] for key in _ACTIVE_PORTS if key in notes), None)
    host = spec.get("hostname") or spec.get("nodeName")
    found = []
    for rank, port in enumerate(ports):
        if active is None or str(port) in map(str.strip, active.split(",")):
            found.append(endpoint := endpoints.at(status["podIP"], port))
            endpoint.name, endpoint.namespace = f"{meta['name']}-rank-{rank}", meta["namespace"]
            # A pod's only port may have any number of ranks behind it.
            endpoint.rank = rank if len(ports) > 1 else None
            endpoint.labels = ({_HOST_LABEL: host} if host else {}) | (meta.get("labels") or {})
    return found


def objectives_of(
    objects: Iterable[Object], pool: Pool, labels: Mapping[str, str] | None = None
) -> Objectives:
    """Of those that refer to the pool. The oldest object wins, and a bad one is skipped.

    `labels` are the InferencePool's own.
    """
    parts = []
    for each in sorted(objects, key=lambda o: str(o["metadata"].get("creationTimestamp"))):
        spec, name = each.get("spec") or {}, each["metadata"]["name"]
        refs = [spec.get("poolRef") or {}, *(spec.get("poolRefs") or ())]
        named = (pool.name, pool.group) in [
            (r.get("name"), r.get("group", POOL_GROUP)) for r in refs
        ]
        selector = spec.get("poolSelector")
        if not named and selector is None:
            continue
        plain = {key: each[key] for key in ("apiVersion", "kind")}
        try:
            text = json.dumps(plain | {"metadata": {"name": name}, "spec": spec})
            found = objectives.from_text(text, name)[0]
        except ConfigError as error:
            log.warning("skipping the %s %s", each["kind"], error)
            continue
        if named or objectives.LabelSelector.model_validate(selector).matches(labels or {}):
            parts.append(found)
    return merge(parts)

"""Follows a pool in the Kubernetes API. While the API is away, what was last seen stands."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import cache, partial
from http import HTTPStatus
from time import monotonic
from typing import Any

from lightkube import ApiError, AsyncClient, ConfigError
from lightkube.generic_resource import create_namespaced_resource

from warmroute.config import pool as pools
from warmroute.config.pool import Object, Pool, Selection
from warmroute.core import Endpoint
from warmroute.core.admission.objectives import Objectives

log = logging.getLogger(__name__)

# A connection can die without a word, so a watch is never trusted for longer than this.
RELIST_SECONDS = 300.0
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.2, 5.0
# For a kind that is not installed, or that we may not read.
ABSENT_RETRY_SECONDS = 30.0
# An API server that is starting answers 403 until it has read the roles, and 404 until it has read
# the CRDs. That takes it a few seconds, so a refusal that is new is believed only after this long.
STARTING_SECONDS = 30.0
_REFUSALS = {403: "the role does not allow it", 404: "its CRD is not installed"}

_ALPHA = [("llm-d.ai", "v1alpha2"), (pools.OLDER_GROUP, "v1alpha2")]
# The groups and versions of each kind, newest first.
_KINDS = {"InferenceObjective": [("llm-d.ai", "v1"), *_ALPHA], "InferenceModelRewrite": _ALPHA}


@cache
def _resource(group: str, version: str, kind: str, plural: str) -> Any:
    """Generic, so that objects stay plain data and a field of a newer release does no harm."""
    return create_namespaced_resource(group, version, kind, plural)


class PoolWatch:
    def __init__(
        self,
        pool: Pool,
        on_endpoints: Callable[[Sequence[Endpoint]], None],
        on_objectives: Callable[[Objectives], None],
    ) -> None:
        """Raises ValueError if there are no credentials."""
        try:
            self._client = AsyncClient(namespace=pool.namespace or None)
        except (ConfigError, OSError, KeyError, TypeError) as error:
            raise ValueError(
                f"no access to Kubernetes, in a pod or by KUBECONFIG: {error}"
            ) from None
        self._pool = pool
        self._on_endpoints, self._on_objectives = on_endpoints, on_objectives
        self._selection: Selection | None = None
        self._pods: asyncio.Task[None] | None = None
        self._rules: dict[str, Sequence[Object]] = {}
        self._pool_labels: dict[str, str] = {}
        # Each pod's object, and what was made of it.
        self._seen: dict[str, tuple[Object, list[Endpoint]]] = {}

    async def run(self) -> None:
        pool = self._pool
        try:
            async with asyncio.TaskGroup() as self._group:
                if pool.selection:
                    self._select(pool.selection)
                    return
                version = "v1" if pool.group == pools.POOL_GROUP else "v1alpha2"
                kind = _resource(pool.group, version, "InferencePool", "inferencepools")
                named = {"metadata.name": pool.name}
                self._group.create_task(self._follow([kind], self._pool_changed, fields=named))
                for name, versions in _KINDS.items() if pool.with_objectives else ():
                    kinds = [_resource(*each, name, f"{name.lower()}s") for each in versions]
                    changed = partial(self._rules_changed, name)
                    self._group.create_task(self._follow(kinds, changed, optional=True))
        finally:
            await self._client.close()

    def _pool_changed(self, found: Sequence[Object]) -> None:
        if not found:
            log.warning("there is no InferencePool %s/%s", self._client.namespace, self._pool.name)
        self._select(pools.selection_of(found[0]) if found else None)
        if found and (labels := found[0]["metadata"].get("labels") or {}) != self._pool_labels:
            self._pool_labels = labels
            self._tell_objectives()

    def _select(self, selection: Selection | None) -> None:
        if selection != self._selection and self._pods:
            self._pods.cancel()
        if selection is None:
            self._on_endpoints([])
        elif selection != self._selection:
            pods, self._seen = [_resource("", "v1", "Pod", "pods")], {}
            changed = partial(self._pods_changed, selection.ports)
            # A key without a value is sent as it is, so this passes on any selector.
            following = self._follow(pods, changed, labels={selection.selector: None})
            self._pods = self._group.create_task(following)
        self._selection = selection

    def _pods_changed(self, ports: Sequence[int], pods: Sequence[Object]) -> None:
        before, self._seen = self._seen, {}
        for pod in pods:
            known = before.get(name := pod["metadata"]["name"])
            unchanged = known and known[0] is pod
            self._seen[name] = (
                known if known and unchanged else (pod, pools.endpoints_of(pod, ports))
            )
        self._on_endpoints([e for _, found in self._seen.values() for e in found])

    def _rules_changed(self, kind: str, found: Sequence[Object]) -> None:
        self._rules[kind] = found
        self._tell_objectives()

    def _tell_objectives(self) -> None:
        everything = (each for objects in self._rules.values() for each in objects)
        self._on_objectives(pools.objectives_of(everything, self._pool, self._pool_labels))

    async def _follow(
        self,
        kinds: Sequence[Any],
        changed: Callable[[Sequence[Object]], None],
        optional: bool = False,
        **selectors: Any,
    ) -> None:
        """The first of `kinds` that exists. A lost watch starts over, or would miss deletions."""
        what, pause, said = kinds[0].__name__, FIRST_RETRY_SECONDS, ""
        # The latest status, and since when it has stood. The very first is believed at once.
        health_state, since = None, -math.inf
        while True:
            began = monotonic()
            try:
                async with asyncio.timeout(RELIST_SECONDS) as limit:
                    kind, objects, version = await self._list(kinds, selectors)
                    if said:
                        log.info("following each %s again", what)
                    said = ""
                    changed(list(objects.values()))
                    events: Any = self._client.watch(kind, resource_version=version, **selectors)
                    async with aclosing(events):
                        async for verb, item in events:
                            objects[item["metadata"]["name"]] = item
                            if verb == "DELETED":
                                del objects[item["metadata"]["name"]]
                            changed(list(objects.values()))
            except Exception as error:
                if monotonic() - began > LONGEST_RETRY_SECONDS:  # It worked for a while.
                    pause, health_state = FIRST_RETRY_SECONDS, HTTPStatus.OK.value
                if limit.expired():
                    continue
                code = _status(error)
                if health_state not in (None, code):
                    since = monotonic()
                health_state = code
                refusal = _REFUSALS.get(code) if monotonic() - since >= STARTING_SECONDS else None
                trouble = refusal or (f"status {code}" if code else type(error).__name__)
                if trouble != said and code != 410:
                    level = logging.INFO if optional and code == 404 else logging.WARNING
                    log.log(
                        level, "cannot follow each %s, so keeping those known: %s", what, trouble
                    )
                    said = trouble
                await asyncio.sleep(ABSENT_RETRY_SECONDS if optional and refusal else pause)
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)

    async def _list(
        self, kinds: Sequence[Any], selectors: dict[str, Any]
    ) -> tuple[Any, dict[str, Object], str]:
        listing = self._client.list(kinds[0], **selectors)
        try:
            objects = {item["metadata"]["name"]: item async for item in listing}
        except ApiError as error:
            if _status(error) == 404 and kinds[1:]:
                return await self._list(kinds[1:], selectors)
            raise
        return kinds[0], objects, listing.resourceVersion


def _status(error: Exception) -> int:
    if isinstance(error, ApiError) and error.status.code:
        return int(error.status.code)
    return int(getattr(getattr(error, "response", None), "status_code", 0))

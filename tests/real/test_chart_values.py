"""Each of the chart's values takes effect, and real Helm refuses any other."""

import json
from copy import deepcopy

import pytest
import yaml

from tests.real.cluster import CHART, EVERY_OPTION, guide_blocks, render, rendered
from warmroute.config.adapters import Listed

SCHEMA = json.loads((CHART / "values.schema.json").read_text())
DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
POOL = {"pool": {"name": "pool"}}


def settings(values, schema=SCHEMA):
    """The paths of the chart's own keys. Below them are Kubernetes' objects, or the user's maps."""
    for key, value in values.items():
        inner = schema["properties"][key]
        if "properties" in inner:
            yield from ((key, *path) for path in settings(value, inner))
        else:
            yield (key,)


def changed(values, path, edit):
    values = parent = deepcopy(values)
    for key in path[:-1]:
        parent = parent[key]
    edit(parent, path[-1])
    return values


def test_the_schema_has_just_the_keys_of_the_values_file_and_the_adapters_file():
    known = SCHEMA["properties"]
    assert known.keys() - DEFAULTS.keys() == {"global", "enabled"}
    for key, value in DEFAULTS.items():
        assert "properties" not in known[key] or known[key]["properties"].keys() == value.keys()
    entry = known["adapters"]["properties"]["list"]["items"]["properties"]
    assert entry.keys() == {field.alias for field in Listed.model_fields.values()}


def test_every_value_changes_what_is_rendered():
    # These rule out some of the others, and have tests of their own.
    assert {*settings(DEFAULTS)} - {*settings(EVERY_OPTION)} == {
        *(("destinationRule", key) for key in DEFAULTS["destinationRule"]),
        *(("store", key) for key in ("url", "secret")),
        *((key, "enabled") for key in ("valkey", "networkPolicy", "podDisruptionBudget")),
        ("networkPolicy", "gateways"),
        ("serviceAccount", "create"),
    }
    whole = render(EVERY_OPTION)
    assert whole == render(EVERY_OPTION), "with the user's own Secrets, nothing may be random"
    for path in settings(EVERY_OPTION):
        try:
            without = render(changed(EVERY_OPTION, path, dict.pop))
        except AssertionError as error:
            without = str(error)
            assert "execution error" in without  # The chart says that another value needs it.
        assert without != whole, path


def test_a_misspelt_key_is_named_at_every_depth():
    paths = [
        *((key, next(iter(v))) for key, v in DEFAULTS.items() if (key,) not in settings(DEFAULTS)),
        ("podAnnotations",),
        ("resources", "limits"),
        ("adapters", "list", 0, "minCopies"),
        ("autoscaling", "targets", 0, "minReplicas"),
        ("networkPolicy", "clients", 0, "podSelector"),
    ]
    values = EVERY_OPTION | {key: {} for key in DEFAULTS.keys() - EVERY_OPTION.keys()}
    for path in paths:
        values = changed(values, path, lambda parent, key: parent.update({key[:-1]: {}}))
    with pytest.raises(AssertionError) as refused:
        render(values)
    for *parents, key in paths:
        place = "".join(f"/{each}" for each in parents)
        assert f"at '{place}': additional properties '{key[:-1]}' not allowed" in str(refused.value)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"workers": 0}, "/workers"),
        ({"recording": {"enabled": True, "maxSize": None}}, "missing property 'maxSize'"),
        ({"drainTimeoutSeconds": None}, "missing property 'drainTimeoutSeconds'"),
        ({"config": {"plugins": []}}, "/config"),
        ({"podLabels": {"app.kubernetes.io/name": "mine"}}, "/podLabels"),
        ({"store": {"url": "redis://a", "secret": "b"}}, "not both"),
        ({"store": {"url": "redis://a"}, "valkey": {"passwordSecret": "b"}}, "chart's own Valkey"),
        ({"serviceAccount": {"create": False}}, "set serviceAccount.name"),
        ({"mode": "picker", "service": {"port": 80}}, "always 9002"),
        ({"mode": "picker", "networkPolicy": EVERY_OPTION["networkPolicy"]}, "gateways"),
    ],
)
def test_a_value_that_cannot_work_is_refused(values, message):
    with pytest.raises(AssertionError, match=message):
        render(POOL | values)


@pytest.mark.parametrize(
    ("resources", "requests"),
    [
        ({}, {"cpu": "4", "memory": "4Gi"}),
        (None, {"cpu": "4", "memory": "4Gi"}),
        ({"requests": {"cpu": "500m"}}, {"cpu": "500m", "memory": "4Gi"}),
        # Kubernetes refuses a request above its limit.
        ({"limits": {"memory": "2Gi"}}, {"cpu": "4"}),
    ],
)
def test_resources_follow_the_workers(resources, requests):
    deployment = rendered(POOL | {"workers": 4, "resources": resources})["Deployment", "router"]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["requests"] == requests


def test_parts_can_be_left_out():
    off = {"enabled": False}
    values = POOL | {"mode": "picker", "replicas": 2}
    account = {"create": False, "name": "mine"}
    less = {"valkey": off, "networkPolicy": off, "podDisruptionBudget": off}
    kept = rendered(values | less | {"serviceAccount": account})
    assert {kind for kind, _ in kept} == {
        "ConfigMap",
        "Deployment",
        "Service",
        "Role",
        "RoleBinding",
    }
    assert kept["RoleBinding", "router"]["subjects"][0]["name"] == "mine"


def test_the_guide_s_values_render():
    blocks = guide_blocks("kubernetes.md")
    assert blocks and all(render(blocks[0] | each) for each in blocks)

"""The chart's adapter catalog, as real Helm renders it."""

import pytest

from tests.real import cluster
from warmroute.config.adapters import from_text

# Without a store, the chart makes no random Secret.
POOL = {"pool": {"name": "pool"}, "valkey": {"enabled": False}}
VOLUME = {"persistentVolumeClaim": {"claimName": "adapters"}}


def rendered(**adapters):
    named = cluster.rendered(POOL | {"adapters": adapters})
    return named["Deployment", "router"]["spec"]["template"], named


def test_the_folder_and_the_list_are_mounted_where_the_flags_say():
    listed = [{"name": "sql", "minCopies": 2}]
    pod, objects = rendered(dir="/adapters", volume=VOLUME, list=listed)
    (container,) = pod["spec"]["containers"]
    flags = dict(arg.partition("=")[::2] for arg in container["args"])
    volumes = {volume.pop("name"): volume for volume in pod["spec"]["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
    assert mounted[flags["--adapters-dir"]] == VOLUME
    folder, _, file = flags["--adapters-file"].rpartition("/")
    text = objects["ConfigMap", mounted[folder]["configMap"]["name"]]["data"][file]
    assert [(e.name, e.min_copies) for e in from_text(text, file, has_folder=True)] == [("sql", 2)]


def test_a_change_to_the_list_does_not_restart_the_pods():
    assert rendered(list=[])[0] == rendered(list=[{"name": "sql", "path": "/a"}])[0]
    assert "adapters" not in str(rendered()[0])


def test_a_folder_needs_its_volume():
    with pytest.raises(AssertionError, match="together"):
        rendered(dir="/adapters")

import pytest

from tests.harness import config
from warmroute.core import Metrics
from warmroute.testing import Router, endpoint, request, scores

MEANINGS = {  # the request's model, then its base model and adapter
    "a base model": ("base", "base", ""),
    "an adapter that only the last server lists": ("sql", "base", "sql"),
    "an adapter that is only seen running": ("busy", "", "busy"),
    "base and adapter": ("base:sql", "base", "sql"),
    "the first colon splits": ("base:sql:v2", "base", "sql:v2"),
    "an adapter that has left the lists": ("base:gone", "base", "gone"),
    "any base before a listed adapter": ("default:sql", "base", "sql"),
    "a listed base model is not split": ("base:8b", "base:8b", ""),
    "a listed adapter is not split": ("sql:v2", "base", "sql:v2"),
    "an unknown name": ("other", "", ""),
    "an unknown name with a colon": ("llama3:70b", "", ""),
}


def fleet():
    return [
        endpoint("a", models=["base", "base:8b"], running_adapters=["busy"]),
        endpoint("b", models=["base"], adapters=["sql", "sql:v2"]),
    ]


def meaning(call):
    return call.flight.request.base_model, call.flight.request.adapter


@pytest.mark.parametrize(("model", "base", "adapter"), MEANINGS.values(), ids=MEANINGS)
def test_a_model_name_is_resolved_from_all_servers(model, base, adapter):
    assert meaning(Router([], fleet()).send(request(model=model))) == (base, adapter)


def test_an_adapter_with_a_colon_goes_to_the_server_that_lists_it():
    router = Router([], fleet())
    assert {router.send(request(model="base:sql:v2")).endpoint for _ in range(20)} == {"b"}


def test_names_follow_lists_scrapes_and_departures():
    a, b = fleet()
    router = Router([], [a, b])
    router.fleet.observe(a, Metrics(running_adapters=frozenset({"new"})), 0)
    assert meaning(router.send(request(model="new"))) == ("", "new")
    router.fleet.set_models(b, {**b.models, "sql": {"parent": "base:8b"}})
    assert meaning(router.send(request(model="sql"))) == ("base:8b", "sql")
    router.fleet.remove(b)
    assert meaning(router.send(request(model="sql"))) == ("", "")


def test_base_and_adapter_prefers_the_server_that_runs_the_adapter():
    servers = [
        endpoint("a", adapters=["sql"], running_adapters=["sql"], max_adapters=1),
        endpoint("b", adapters=["sql"], running_adapters=["chat"], max_adapters=1),
    ]
    given = scores("lora-affinity-scorer", {}, servers, request(model="base:sql"))
    assert given == {"a": 1, "b": 0}


def test_a_request_that_waited_is_resolved_from_the_new_lists():
    router = Router(config("queue-scorer", featureGates=["flowControl"]), [])
    call = router.send(request(model="sql"))
    assert call.held and meaning(call) == ("", "")
    router.fleet.add(server := fleet()[1])
    router.fleet.observe(server, Metrics(waiting=0, running=0, kv_usage=0), 0)
    router.advance(1)
    assert (call.endpoint, meaning(call)) == ("b", ("base", "sql"))

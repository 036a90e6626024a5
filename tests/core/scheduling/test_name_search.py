from warmroute.core.scheduling.name_search import ABSENT_SECONDS, BURST_TRIES
from warmroute.testing import Router, endpoint, request


def fleet(names="abcde"):
    return Router([], [endpoint(name, models=["base"]) for name in names])


def ask(router, model, found_on=""):
    """Gives the status that the client sees, and the servers that were asked."""
    call = router.send(request("hi", model))
    while call.endpoint != found_on:
        if call.flight.respond(404, router.now) is not None:
            call.flight.finish(404, router.now)
            return 404, [leg.endpoint.name for leg in call.legs]
    return 200, [leg.endpoint.name for leg in call.finish().legs]


def test_an_unlisted_name_reaches_the_one_server_that_can_resolve_it_and_nobody_is_blamed():
    router = fleet()
    results = [ask(router, f"lora-{i}", found_on="d") for i in range(15)]
    assert {status for status, _ in results} == {200}
    assert max(len(asked) for _, asked in results) > 1 + router.dispatcher.retries
    assert not any(e.health.faults or e.health.misses_in_a_row for e in router.fleet.healthy)


def test_a_mistyped_name_is_searched_for_once_in_a_while():
    router = fleet()
    status, asked = ask(router, "bsae")
    assert (status, sorted(asked)) == (404, list("abcde"))
    assert len(ask(router, "bsae")[1]) == 1
    router.advance(ABSENT_SECONDS)
    assert len(ask(router, "bsae")[1]) == 5


def test_a_flood_of_made_up_names_adds_a_bounded_number_of_requests():
    router = fleet()
    assert sum(len(ask(router, f"x{i}")[1]) for i in range(500)) == 500 + BURST_TRIES
    assert len(router.fleet.healthy) == 5


def test_a_router_that_may_not_retry_asks_one_server():
    router = fleet()
    router.dispatcher.retries = 0
    assert len(ask(router, "lora")[1]) == 1


def test_the_client_gets_a_404_when_filters_allow_no_other_server():
    servers = [endpoint(name, models=["base"], labels={"tier": name}) for name in "ab"]
    only_a = {"type": "label-selector-filter", "parameters": {"matchLabels": {"tier": "a"}}}
    call = Router([only_a], servers).send(request("hi", "bsae"))
    call.flight.respond(404, 0)
    assert (call.refusal.status, call.refusal.code) == (404, "model_not_found")

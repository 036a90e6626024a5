"""The dashboard in a browser, against real routers and servers in this process."""

import asyncio
import re

import pytest
from playwright.sync_api import expect

from tests import browser
from tests.dashboard_lab import STEP_SECONDS, background_lab
from tests.harness import PROMPT, STREAM_HEAD, TOKEN, answers, chunk, hang, reply, until
from warmroute.core import Endpoint
from warmroute.core.api.faults import Fault
from warmroute.observe.status import snapshot, window

STREAM = PROMPT | {"stream": True, "stream_options": {"include_usage": True}}
# Far more than a mock needs, even on a busy machine.
TARGETS = {"ttft_target_ms": 20_000, "tpot_target_ms": 5000}
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def shared_page():
    expect.set_options(timeout=20_000)
    with pytest.MonkeyPatch.context() as patch, browser.chromium() as chromium:
        patch.setattr(window, "STEP_SECONDS", STEP_SECONDS)
        page = chromium.new_page(viewport=DESKTOP)
        page.clock.install()
        yield page


@pytest.fixture
def page(shared_page):
    """No test may leave a script error, a breach of the security policy or a call elsewhere."""
    page, faults = shared_page, []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Content Security" in line.text and faults.append(line.text),
        "request": lambda call: "127.0.0.1:" in call.url or faults.append(call.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not faults


@pytest.fixture
def world():
    with background_lab() as world:
        yield world


def start(world, servers=1, adapters=(), **options):
    mocks = world.run(world.lab.vllm(servers, adapters))
    router = world.run(world.lab.router(*mocks, **TARGETS | options))
    world.run(until(lambda: all(each.models for each in router.endpoints)))
    return router


def send(world, router, name="", body=STREAM, times=1, **headers):
    async def all_of_them():
        given = headers | ({"x-request-id": name} if name else {})
        return [await router.post(body, headers=given) for _ in range(times)]

    return world.run(all_of_them())[-1]


def keep_sending(world, router, bodies=(STREAM,)):
    """For at most a minute. Cancel the result to stop it sooner."""

    async def traffic():
        for _ in range(2000):
            for body in bodies:
                await router.post(body)
            await asyncio.sleep(0.03)

    sending = world.start(traffic())
    world.call(world.lab.stack.callback, sending.cancel)
    return sending


def visit(page, router, query=""):
    page.mouse.move(0, 0)
    page.goto(router.admin_url + "/" + query)
    expect(page.locator("#freshness")).to_contain_text("Live")


def refreshed(page):
    """The second call for the status goes out only after the first one has been drawn."""
    for _ in range(2):
        page.wait_for_event("response", lambda reply: reply.url.endswith("debug/status"))


def tile(page, title):
    return page.locator(f".tile[data-key='{title}']")


def names(page, section):
    return page.locator(f"#{section} tbody .name")


def colour(locator):
    """Its strongest channel, if it has one."""
    found = locator.evaluate("node => getComputedStyle(node).color")
    red, green, blue = map(int, re.findall(r"\d+", found)[:3])
    return "red" if red > 2 * green else "green" if green > 1.3 * max(red, blue) else "plain"


def test_a_request_is_found_by_id_under_traffic_and_has_a_link(world, page):
    router = start(world)
    send(world, router, "mine/1 #a")
    send(world, router, body=PROMPT, times=20)
    keep_sending(world, router)
    visit(page, router)
    expect(names(page, "requests")).to_have_count(15)
    expect(page.locator("#requests")).not_to_contain_text("mine")
    page.get_by_label("Search by request id").fill("ine/1")
    expect(names(page, "requests")).to_have_text(["mine/1 #a"])
    expect(page.locator("#requests [data-title=Time]")).to_have_text(re.compile(r"\d\d:\d\d:\d\d"))
    names(page, "requests").click()
    page.goto(page.url)
    expect(page.locator("dialog h2")).to_have_text("mine/1 #a")
    expect(page.locator("dialog .opening")).to_contain_text("won because")


def test_requests_can_be_paused_and_filtered_by_outcome_server_and_team(world, page, tmp_path):
    calm, hasty = "Bearer calm-0123456789abcdef", "Bearer hasty-0123456789abcdef"
    (teams := tmp_path / "teams.yaml").write_text(
        f"version: 1\nteams:\n- {{name: calm, keys: [{calm[7:]}]}}\n"
        f"- {{name: hasty, keys: [{hasty[7:]}], ttftTargetMs: 0.001}}\n"
    )
    router = start(world, 2, config="round-robin", teams_file=teams)
    good = send(world, router, "good", authorization=calm)
    send(world, router, "late", authorization=hasty)
    visit(page, router)
    expect(names(page, "requests")).to_have_text(["late", "good"])

    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#requests .held")).to_contain_text("Paused · as of")
    send(world, router, "typo", STREAM | {"model": "bsae"}, authorization=hasty)
    refreshed(page)
    expect(names(page, "requests")).to_have_text(["late", "good"])
    page.get_by_role("button", name="Resume").click()
    expect(names(page, "requests")).to_have_text(["typo", "late", "good"])

    for name, value, found in [("show", "failed", "typo"), ("show", "slow", "late")]:
        page.select_option(f"select[name={name}]", value)
        expect(names(page, "requests")).to_have_text([found])
    page.select_option("select[name=show]", "")
    page.select_option("select[name=server]", good.headers["x-warmroute-endpoint"])
    expect(names(page, "requests")).to_have_text(["typo", "good"])
    page.select_option("select[name=team]", "calm")
    expect(names(page, "requests")).to_have_text(["good"])


def test_an_explanation_is_a_sentence_and_then_a_sorted_table(world, page):
    router = start(world, 3, adapters=["sql"])
    body = STREAM | {"model": "sql", "prompt": "word " * 2000}
    winner = send(world, router, "again", body, times=2).headers["x-warmroute-endpoint"]
    visit(page, router, "?request=again")
    sentence = page.locator("dialog .body > :first-child")
    expect(sentence).to_have_text(
        re.compile(rf"^{winner} won because it had an estimated [\d,]+ tokens")
    )
    expect(sentence).to_contain_text("had the adapter sql loaded")
    expect(page.locator(".ranking")).to_contain_text("The lowest cost wins")
    rows = [row.split("\t") for row in page.locator(".ranking tbody tr").all_inner_texts()]
    assert rows[0][:2] == [winner, "chosen"] and all(all(row) for row in rows)
    assert [row[-1] for row in rows] == ["loaded", "not loaded", "not loaded"]
    costs = [float(row[2].split()[-1]) for row in rows]
    assert costs == sorted(costs)


def expect_outage(page, cause):
    expect(page.locator("#outage")).to_contain_text(cause)
    expect(page.locator("#outage")).to_contain_text(re.compile(r"is from \d\d:\d\d:\d\d"))
    expect(page.locator("main")).to_have_css("opacity", "0.5")
    expect(page.locator("#freshness")).to_have_text("Not live")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(page.locator("#outage")).to_be_in_viewport()


def test_a_frozen_or_stopped_router_dims_the_page_with_the_time_and_the_cause(world, page):
    router = start(world)
    visit(page, router)
    with world.frozen():
        for _ in range(100):
            page.clock.fast_forward(5000)
            if "did not answer" in page.inner_text("#outage"):
                break
        expect_outage(page, "It may be frozen")
    expect(page.locator("#outage")).to_be_hidden()
    expect(page.locator("main")).to_have_css("opacity", "1")
    world.close()
    expect_outage(page, "It may have stopped")
    expect(page.locator("#requests .held")).to_contain_text("Not refreshed")


def test_a_new_token_is_named_as_the_cause(world, page):
    router = start(world, debug_token="first")
    page.goto(router.admin_url.replace("//", "//me:first@"))
    expect(page.locator("#freshness")).to_contain_text("Live")
    page.get_by_label("Filter servers").fill("127")
    world.call(object.__setattr__, router.runtime.settings, "debug_token", "second")
    expect_outage(page, "refused this page's token")


def test_no_traffic_shows_as_no_data_and_as_a_gap_in_the_chart(world, page):
    router = start(world)
    sending, ttft = keep_sending(world, router), tile(page, "TTFT, median")
    visit(page, router)
    expect(ttft.locator(".value")).to_have_text(re.compile(r"\d m?s"))
    sending.cancel()
    expect(ttft.locator(".value")).to_have_text("No data")
    expect(tile(page, "On target").locator(".value")).to_have_text("No data")
    pieces = ttft.locator("path.main").get_attribute("d").count("M")
    keep_sending(world, router)
    expect(ttft.locator(".value")).to_have_text(re.compile(r"\d m?s"))
    assert ttft.locator("path.main").get_attribute("d").count("M") > pieces > 0


def test_whole_replies_are_on_target_and_a_mistyped_model_does_not_count(world, page):
    router = start(world)
    keep_sending(world, router, [PROMPT, PROMPT | {"model": "bsae"}])
    visit(page, router)
    expect(page.locator("#requests")).to_contain_text("rejected")
    expect(tile(page, "On target").locator(".value")).to_have_text("100%")
    assert colour(tile(page, "On target").locator(".value")) == "green"
    expect(page.locator("#troubles")).to_contain_text("Nothing is wrong")


def test_stuck_and_abandoned_requests_count_as_misses(world, page):
    server = world.run(world.lab.scripted(hang))
    router = world.run(world.lab.router(server, ttft_target_ms=50))
    clients = [world.start(router.post(STREAM)) for _ in range(3)]
    visit(page, router)
    expect(tile(page, "On target").locator(".value")).to_have_text("0%")
    expect(page.locator("#troubles")).to_contain_text("3 open requests are already late")
    expect(page.locator("#requests .badge")).to_have_text(["stuck"] * 3)
    for client in clients:
        client.cancel()
    expect(page.locator("#requests .badge")).to_have_text(["abandoned"] * 3)
    expect(page.locator("#troubles")).to_contain_text("the client gave up")
    expect(page.locator("#models [data-title='On target']")).to_have_text("0%")


def test_shares_targets_and_failures_are_shown_and_colour_means_something(world, page):
    servers = [world.run(world.lab.scripted(answers(reply(500)))) for _ in range(2)]
    router = world.run(world.lab.router(*servers, retries=0, **TARGETS))
    visit(page, router)
    expect(tile(page, "TTFT, median")).to_contain_text("target 20 s")
    expect(tile(page, "TPOT, median")).to_contain_text("target 5 s")
    assert colour(page.locator("#servers .badge").first) == "green"

    def serve():
        for server, answered in zip(router.endpoints, (20, 9), strict=True):
            for _ in range(answered):
                router.fleet.health.answered(server, router.fleet.health.now)
        router.fleet.health.blame(
            router.endpoints[1], Fault.SERVER_ERROR, True, router.fleet.health.now
        )

    world.call(serve)
    for server, share, failures in zip(router.endpoints, ("67%", "33%"), "01", strict=True):
        row = page.locator(f"#servers tr[data-key='{server.name}']")
        expect(row.locator("[data-title=Share], [data-title=Failures]")).to_have_text(
            [share, failures]
        )
    send(world, router, times=3)
    expect(page.locator("#models [data-title=Failed]")).to_have_text("3")
    for server in servers:
        world.call(server.stop)
    expect(page.locator("#troubles")).to_contain_text("No server is in service")
    assert colour(page.locator("#servers .badge").first) == "red"
    assert colour(page.locator("#troubles .badge").first) == "red"


@pytest.fixture
def large(world):
    """100 servers and 1,000 adapters. The servers are never called, so they stay as they are."""
    router = start(world)
    models = {"base": {}} | {f"customer-{n}": {"parent": "base"} for n in range(1000)}

    def grow():
        for number in range(99):
            server = Endpoint(f"10.20.30.{number}:8000", "http://127.0.0.1:1", healthy=True)
            server.models = models
            router.fleet.add(server)
        router.fleet.eject(router.endpoints[88], "it refused the connection")

    send(world, router, body=STREAM)
    world.call(grow)
    return router


def test_a_large_fleet_has_trouble_first_a_filter_and_natural_order(large, page):
    visit(page, large)
    trouble = page.locator("#troubles li").first
    expect(trouble).to_contain_text("Server 10.20.30.87:8000 is down It refused the connection.")
    expect(trouble).to_contain_text(re.compile(r"since .*\d\d:\d\d:\d\d"))
    expect(trouble).to_be_in_viewport()
    expect(names(page, "servers").first).to_have_text("10.20.30.87:8000")
    assert page.evaluate("document.body.scrollHeight") < 2200
    expect(names(page, "adapters")).to_have_text([f"customer-{n}" for n in range(10)])
    expect(page.locator("#adapters .badge").first).to_have_text("not loaded")
    page.get_by_label("Filter adapters").fill("customer-99")
    expect(names(page, "adapters")).to_have_text([f"customer-{n}" for n in (99, *range(990, 999))])
    page.get_by_label("Filter servers").fill("down")
    expect(names(page, "servers")).to_have_count(1)
    page.get_by_label("Filter servers").fill("10.20")
    for _ in ("up", "down"):
        page.locator("#servers").get_by_role("button", name="Server").press("Enter")
    expect(names(page, "servers").first).to_have_text("10.20.30.98:8000")


def test_ids_and_addresses_stay_whole_on_a_phone(large, page, request):
    page.set_viewport_size(PHONE)
    request.addfinalizer(lambda: page.set_viewport_size(DESKTOP))
    visit(page, large)
    expect(names(page, "requests")).to_have_count(1)
    broken = page.locator("main .name, main td:not(:first-child) > span").evaluate_all(
        "all => all.filter(node => node.getBoundingClientRect().height > 30).map(n => n.innerText)"
    )
    assert not broken
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert names(page, "requests").evaluate("node => node.scrollWidth <= node.clientWidth")


def test_selected_text_and_the_focus_outlive_a_refresh(world, page):
    router = start(world)
    keep_sending(world, router)
    visit(page, router)
    for section in ("servers", "requests"):
        names(page, section).first.wait_for()
        selected = page.evaluate(
            """(section) => {
              getSelection().selectAllChildren(document.querySelector(`#${section} tbody tr`));
              return String(getSelection());
            }""",
            section,
        )
        refreshed(page)
        assert page.evaluate("String(getSelection())") == selected != ""
        expect(page.locator(f"#{section} .held")).to_contain_text("Paused while text is selected")
    page.evaluate("getSelection().empty()")

    page.get_by_role("button", name="Pause").press("Tab")
    focused = page.evaluate("document.activeElement.innerText")
    send(world, router, body=PROMPT, times=16)
    refreshed(page)
    page.keyboard.press("Enter")
    expect(page.locator("dialog h2")).to_have_text(focused)
    page.keyboard.press("Escape")
    expect(page.locator("#requests a:focus")).to_have_text(focused)


def cells(page, section, name, *titles):
    wanted = ", ".join(f"[data-title='{title}']" for title in titles)
    return page.locator(f"#{section} tr[data-key='{name}']").locator(wanted)


def test_a_lock_out_a_flood_refusals_and_a_drain_are_told_as_they_happen(
    world, page, tmp_path, monkeypatch
):
    # So that nothing leaves the tables before the test ends.
    monkeypatch.setattr(window, "WINDOW_STEPS", 2000)
    monkeypatch.setattr(snapshot, "WINDOW_STEPS", 2000)
    batch, capped = "Bearer batch-0123456789abcdef", "Bearer capped-0123456789abcdef"
    (teams := tmp_path / "teams.yaml").write_text(
        f"version: 1\nteams:\n- {{name: batch, keys: [{batch[7:]}]}}\n"
        f"- {{name: capped, keys: [{capped[7:]}], maxOpenRequests: 1}}\n"
    )
    server = world.run(world.lab.scripted(hang))
    router = world.run(world.lab.router(server, teams_file=teams, ttft_target_ms=50))
    world.run(until(lambda: router.endpoints[0].models))
    send(world, router, times=5, authorization="Bearer wrong")
    visit(page, router)
    troubles = page.locator("#troubles")
    expect(troubles).to_contain_text("Every request has a wrong key")

    keys = [batch] * 20 + [capped] * 9
    clients = [world.start(router.post(STREAM, headers={"authorization": key})) for key in keys]
    expect(troubles).to_contain_text("Team batch is flooding model base It has 20 of the 21 open")
    columns = "Requests", "Running", "Refused"
    expect(cells(page, "teams", "batch", *columns)).to_have_text(["20", "20", "0"])
    expect(cells(page, "teams", "capped", *columns)).to_have_text(["9", "1", "8"])
    expect(cells(page, "models", "base", *columns)).to_have_text(["29", "21", "8"])
    expect(page.locator("#servers")).to_contain_text("13 requests on none of these servers")

    draining = world.start(router.proxy.drain(60))
    expect(troubles).to_contain_text("The router is draining")
    for each in (*clients, draining):
        each.cancel()
    expect(cells(page, "teams", "batch", "Running", "Abandoned")).to_have_text(["0", "20"])
    expect(troubles.locator("details")).to_contain_text("Team batch was flooding model base")


def test_a_slow_server_is_named_although_none_of_its_streams_ends(world, page):
    def streaming(tokens_at_a_time):
        async def script(request, reader, writer):
            writer.write(STREAM_HEAD)
            for _ in range(600):
                if not writer.is_closing():
                    writer.write(chunk(TOKEN * tokens_at_a_time))
                    await asyncio.sleep(0.05)

        return script

    servers = [world.run(world.lab.scripted(streaming(tokens))) for tokens in (1, 20)]
    router = world.run(world.lab.router(*servers, config="round-robin"))
    clients = [world.start(router.post(STREAM)) for _ in servers]
    visit(page, router)
    expect(page.locator("#troubles")).to_contain_text(f"Server 127.0.0.1:{servers[0].port} is slow")
    for client in clients:
        client.cancel()


def test_links_open_the_very_request_close_with_back_and_hold_no_token(world, page):
    router = start(world, 2, debug_token="sesame")
    chat = {"model": "base", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    for body in (chat | {"model": "bsae"}, chat, chat):
        world.run(router.post(body, "/v1/chat/completions", {"x-request-id": "twin"}))

    def add_named_servers():
        for number in (3, 30):
            url = f"http://127.0.0.1:{number}"
            router.fleet.add(Endpoint(f"gpu-{number}", url, healthy=True, models={"other": {}}))

    world.call(add_named_servers)
    page.goto(router.admin_url.replace("//", "//me:sesame@") + "/?id=twin")
    dialog = page.locator("dialog")
    names(page, "requests").last.click()
    expect(dialog.locator("dl")).to_contain_text("bsae")
    expect(page.locator("#requests [data-title='Prompt tokens']").last).not_to_have_text("0")
    addresses = page.evaluate("[document.URL, ...[...document.links].map(link => link.href)]")
    assert len(addresses) > 10 and not any("sesame" in each for each in addresses)
    page.go_back()
    expect(dialog).to_be_hidden()

    names(page, "requests").first.click()
    expect(dialog.locator("dl")).to_contain_text("predicted 0")
    expect(dialog).to_contain_text("Cached tokens are estimates")
    page.keyboard.press("Escape")
    expect(page).to_have_url(router.admin_url + "/?id=twin")

    for typed, found in [
        ("gpu-3", ["gpu-3", "gpu-30"]),
        ('"gpu-3"', ["gpu-3"]),
        (":30 gpu", ["gpu-30"]),
    ]:
        page.get_by_label("Filter servers").fill(typed)
        expect(names(page, "servers")).to_have_text(found)


def test_markup_in_a_name_stays_text(world, page):
    router, name = start(world), "<script>window.ran=1</script><img src=x>"
    send(world, router, name, PROMPT | {"model": name})
    visit(page, router)
    names(page, "requests").click()
    expect(page.locator("dialog dl")).to_contain_text(name)
    assert page.evaluate("window.ran") is None and not page.locator("img").count()

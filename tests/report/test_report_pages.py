"""What a reader sees on the pages of bench and compare."""

import json
import re

import pytest

from tests.browser import chromium
from tests.released.served import FILES
from tests.report import made_up
from tests.report.made_up import at_rate, comparison, load_test, pair, searched
from warmroute.cli import main, provenance
from warmroute.report import bench_diff, bench_run, plan
from warmroute.report import comparison as compare
from warmroute.report.bench_verdict import UNLIKE
from warmroute.report.stages import Run
from warmroute.sim.planner.resources import RESOURCES

DESKTOP, PHONE = 1200, 360
LONG_PATH = "/srv/experiments/routing/december/overnight/candidates/tuned"
MARKUP = '<img src=x onerror="document.title=1"><b>'


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_page()


@pytest.fixture
def show(tab):
    def load(html, width=DESKTOP):
        tab.set_viewport_size({"width": width, "height": 800})
        tab.set_content(html)
        return Page(tab)

    return load


class Page:
    def __init__(self, tab):
        self.tab = tab

    def texts(self, selector):
        return self.tab.locator(selector).all_inner_texts()

    @property
    def opening(self):
        return " ".join(self.texts("header p"))

    def rows(self, title):
        """Those that show, with the headings first."""
        rows = self.texts(f"section:has(h2:text-is('{title}')) > .scroll tr")
        return [row.split("\t") for row in rows]

    def pairs(self, selector):
        return dict(zip(self.texts(f"{selector} dt"), self.texts(f"{selector} dd"), strict=True))


def one_run(report):
    return bench_run.html(Run(report))


def diff(runs, paths=("before", "after")):
    return bench_diff.html(runs, paths)


def policies(*each, **keys):
    return compare.html(comparison(*each, **keys), provenance.made())


def test_sweeps_are_ranked_by_capacity_and_meet_only_at_equal_rates(show):
    page = show(diff(made_up.two_sweeps()))
    assert page.opening.startswith(
        '"after" is better: its capacity is 134 requests a second, 12.8 times the 10.5 of "before".'
        " That is beyond the noise"
    )
    by_load = {row[0]: row[1:4] for row in page.rows("By load")}
    assert by_load["10/s"] == ["98.0%", "100.0%", "+2.0 points"]
    assert by_load["160/s"] == ["-", "10.0%", "-"]
    assert "(all)" not in by_load


def test_a_faster_run_with_an_outage_loses_to_a_clean_one(show):
    outage = load_test({10: 1}, ttft=None, pace=0.5, fails=lambda _, n: 100 <= n < 140)
    assert show(diff(pair(load_test({10: 1}, ttft=None), outage))).opening.startswith(
        'At 10 requests a second, "before" is better than "after": 0 of its 200 requests failed,'
        " against 40 of 200 (20%)."
    )


def test_runs_of_unlike_length_have_no_winner(show):
    short, long = load_test({10: 1}, requests=60), load_test({10: 0.2}, requests=400)
    opening = show(diff(pair(short, long))).opening
    assert opening.startswith(UNLIKE) and '60 requests in "before" and 400 requests' in opening


def test_a_repeat_on_the_warm_cache_is_no_winner(show):
    repeat = load_test({10: 1}, pace=0.5, cached=0.94, load={"base_seed": 4711})
    page = show(diff(pair(load_test({10: 1}), repeat)))
    assert page.opening.startswith(UNLIKE) and '0% in "before" and 94% in "after"' in page.opening
    assert ["cached", "0%", "94%", "-"] in page.rows("At 10 requests a second")


@pytest.mark.parametrize(
    ("rates", "opening"),
    [
        ((5, 10, 20, 40), 'At 20 requests a second, "after" is better than "before"'),
        ((5, 10, 20), 'The runs cannot be ranked: no capacity was found for "after"'),
    ],
)
def test_a_better_server_s_interrupted_sweep_does_not_lose(show, rates, opening):
    sweep = {"load": {"sweep": {}}, "ttft": 0.2, "requests": 60}
    weaker = load_test({5: 1, 10: 1, 20: 0.1}, capacity=14, **sweep)
    stopped = {"stopped_by": "interrupted", "last_requests": 20, "pace": 1.5}
    page = show(diff(pair(weaker, load_test(dict.fromkeys(rates, 1), **stopped, **sweep))))
    (warning,) = page.texts(".warnings li")
    assert page.opening.startswith(opening) and warning.startswith('"after": Stopped early')


def test_one_split_in_two_spellings_is_the_same_traffic(show):
    def run(key, pace, **shares):
        split = [{"name": name, "split": share} for name, share in shares.items()]
        return load_test({10: 1}, ttft=None, pace=pace, load={key: split})

    before = run("lora_traffic_split", 2, a=0.7, b=0.3)
    page = show(diff(pair(before, run("traffic_split", 1, b=30, a=70))))
    assert '"after" is better' in page.opening and not page.texts(".warnings li")
    assert show(diff(pair(before, run("traffic_split", 1, b=70, a=30)))).opening.startswith(UNLIKE)


def test_a_dozen_late_stages_give_one_warning_and_the_gravest_comes_first(show):
    report = load_test(dict.fromkeys(range(1, 13), 1), requests=10, stopped_by="a worker died")
    for number, stage in enumerate(report["stages"]):
        stage["load_summary"]["schedule_delay"]["p99"] = 0.1 + 0.2 * (number == 7)
        report["notes"].insert(0, f"THE CLIENT WAS THE LIMIT in stage {number}: as once stored")
    report["notes"].insert(0, "3 replies had no usage.")
    for html in (one_run(report), diff(pair(report, report))):
        stopped, late, usage = show(html).texts(".warnings li")
        assert "a worker died" in stopped and "no usage" in usage
        assert "stages 0, 1, 2," in late and "stage 7 left 300 ms late" in late


def test_adapters_have_their_share_and_a_row_for_every_stage(show):
    report = load_test({5: 1, 10: 0.5}, adapters=["a", "a", "a", "b"], requests=40)
    page = show(one_run(report))
    assert {row[0]: row[1] for row in page.rows("By adapter")[2:]} == {"a": "75%", "b": "25%"}
    assert sorted(row[:3] for row in page.rows("By adapter and stage")[1:]) == [
        [name, stage, share]
        for name, share in (("a", "75%"), ("b", "25%"))
        for stage in ("0: 5/s", "1: 10/s")
    ]
    rows = show(diff(pair(report, report))).rows("By adapter, at other loads")
    assert ["a", "5/s", "75% / 75%"] in [row[:3] for row in rows]


def test_a_rate_is_steady_or_marked(show):
    """Ten answers of 32 tokens a second."""
    report = load_test({10: 1}, requests=30, pace=3)
    assert float(show(one_run(report)).rows("By adapter")[1][-2]) == pytest.approx(320, rel=0.03)
    page = show(one_run(load_test({10: 1}, requests=10, pace=3)))
    assert page.rows("By adapter")[1][-2].endswith("(not steady)")
    assert page.texts(".warnings li")[0].startswith("No rate is steady in stage 0")


def test_a_note_names_its_run(show):
    (note,) = show(diff(made_up.two_sweeps())).texts(".warnings li")
    assert note.startswith('"before": Stopped early')


def test_unlike_targets_get_a_warning_and_decide_nothing(show):
    page = show(diff(pair(load_test({10: 0.8}), load_test({10: 0.8}, ttft=2, pace=2))))
    (warning,) = page.texts(".warnings li")
    assert '"before" has TTFT 100 ms; "after" has TTFT 2,000 ms' in warning
    assert '"before" is better than "after": its median latency' in page.opening
    assert ["on target", "80.0%", "100.0%", "-"] in page.rows("At 10 requests a second")


def test_unlike_loads_get_a_warning_and_no_winner(show):
    page = show(diff(pair(load_test({10: 1}), load_test({50: 0.5}))))
    assert page.opening == "The runs cannot be ranked: they have no load in common."
    assert '"before" ran at 10/s; "after" ran at 50/s' in page.texts(".warnings li")[0]


def test_a_comparison_has_a_column_of_differences(show):
    before, after = load_test({10: 1}, ttft=1), load_test({10: 1}, ttft=1, pace=1.5)
    rows = {
        row[0]: row[-1] for row in show(diff(pair(before, after))).rows("At 10 requests a second")
    }
    assert (rows[""], rows["TTFT p50 ms"], rows["on target"]) == ("difference", "+50%", "0 points")


@pytest.mark.parametrize("render", [one_run, lambda report: diff(pair(report, report))])
def test_a_load_test_gives_its_targets_url_date_and_seed_but_no_secret(show, render):
    html = render(load_test({10: 1}))
    settings = show(html).pairs(".settings")
    assert (settings["Targets"], settings["URL"]) == ("TTFT 100 ms", made_up.URL)
    assert (settings["Seed"], settings["data.input_distribution"]) == ("4711", "256")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC", settings["Started"])
    assert made_up.SECRET not in html


def test_of_200_adapters_the_total_and_the_worst_lead_and_charts_say_whom_they_leave_out(show):
    page = show(one_run(made_up.many_adapters()))
    assert "The worst of 200 adapters at 20/s is customer-150" in page.opening
    names = [row[0] for row in page.rows("By adapter")[1:]]
    assert names[:2] == ["(all)", "customer-150"] and len(names) == 11
    assert page.tab.locator("details tr:has(td)").count() == 190
    chart = "figure:has-text('TTFT by percentile')"
    assert "the worst 7 of 200 adapters" in page.texts(f"{chart} .caption")[0]
    assert page.texts(f"{chart} .key")[:2] == ["(all)", "customer-150"]


def test_a_stored_report_opens_and_says_what_it_lacks(show):
    old = json.loads((FILES / "bench-report.json").read_text())
    rate = old["stages"][0]["load_summary"]["requested_rate"]
    page = show(diff(pair(old, old)))
    assert page.opening.startswith("At 50 requests a second, neither run is better")
    page = show(diff(pair(old, load_test({rate: 1}, ttft=2))))
    assert '12 requests in "before" and 200 requests in "after"' in page.opening
    assert "not recorded in this report" in page.pairs(".settings").values()
    slower = load_test({10: 1}, pace=2, ttft=None)
    del slower["slices"]
    page = show(diff(pair(slower, load_test({10: 1}, ttft=None))))
    assert "Whether that is noise cannot be known" in page.opening


def test_compare_says_which_policy_to_pick(show):
    page = show(policies(searched("rr", 60, [50, 51, 49]), searched("default", 60, [75, 76, 74])))
    assert page.opening.startswith(
        "default is best: its capacity is 75 requests a second, 50% more than the 50 of rr."
        " That is beyond noise"
    )
    assert [row[2] for row in page.rows("By policy")] == ["difference", "-", "-33%"]


def test_compare_defines_its_terms_and_every_dashed_line(show):
    page = show(policies(searched("default", 60, [75, 76])))
    assert {"Capacity", "Ceiling", "Brackets", "Noise", "TTFT"} <= page.pairs("#terms").keys()
    captions = page.texts("figure:has([stroke-dasharray], s) .caption")
    assert len(captions) == 3 and all("The dashed line is the" in each for each in captions)


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_the_ceiling_has_its_own_label_and_a_capacity_stands_by_its_name(show, width):
    page = show(policies(searched("default", 70, [75, 76])), width)
    figure = page.tab.locator("figure").first
    name, value, line, label = (
        figure.locator(each).first.bounding_box()
        for each in (".bar span", ".bar span + span", "s", ".mark")
    )
    assert figure.locator(".mark").inner_text() == "ceiling 98/s"
    assert label["x"] + label["width"] == pytest.approx(line["x"], abs=2)
    assert value["x"] - name["x"] < 80


def test_compare_records_each_flag_that_changes_the_result(show):
    given = "--tail 3 --die-at 0.5 --burst 4 --no-stream --adapter-slots 2 --no-cache-answers"
    with main.get_command(None, "compare").make_context("compare", given.split()):
        flags = provenance.flags()
    settings = show(policies(searched("default", 60, [75]), flags=flags)).pairs(".settings")
    wanted = {"--tail": "3", "--die-at": "0.5", "--burst": "4", "--no-stream": "on"}
    wanted |= {"--adapter-slots": "2", "--cache-answers": "off", "--servers": "8", "Seeds": "1"}
    assert wanted.items() <= settings.items() and "Date" in settings


def test_compare_at_one_rate_draws_a_bar_for_each_policy(show):
    page = show(policies(at_rate("rr", 80, [0.5]), at_rate("default", 80, [1.0])))
    bars = page.tab.locator("figure").first.locator(".track i")
    default, rr = (bar.bounding_box()["width"] for bar in bars.all())
    assert rr / default == pytest.approx(0.5, abs=0.01)
    assert not page.texts("circle")


def test_compare_shows_skipped_rows_and_the_rate_that_was_really_sent(show):
    inputs = {"trace": {"format": "Azure", "notes": ["2 rows were skipped"]}}
    page = show(policies(at_rate("default", 50, [1.0]), inputs=inputs, sent_rates=[2400]))
    sent, skipped = page.texts(".warnings li")
    assert sent.endswith("came at 2,400/s") and skipped == "trace: 2 rows were skipped"
    assert page.pairs(".settings")["File trace"] == "format Azure"


def test_a_target_that_nothing_meets_gets_a_reason(show):
    hopeless = [searched(name, 1, [0.0], tpot=0.007) for name in ("default", "rr")]
    opening = show(policies(*hopeless, tpot_target=0.001)).opening
    assert opening.startswith("No policy meets the targets at any rate")
    assert "p90 TPOT is 7.0 ms, over its target of 1 ms" in opening


def test_large_rates_have_no_exponents(show):
    fast = policies(searched("a", 1.2e6, [1.5e6, 1.6e6]), searched("b", 1.2e6, [1200, 1300]))
    sweep = one_run(load_test({1200: 1, 2400: 0.5}, capacity=1500))
    for html, figure in ((fast, "1,250 (1,200-1,300)"), (sweep, "1,500 requests a second")):
        (text,) = show(html).texts("body")
        assert figure in text and not re.search(r"\de[+-]\d", text)


# Each run of letters and digits that a line's end cuts in two.
BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
  for (let node; (node = walker.nextNode()); )
    for (const word of node.data.matchAll(/\\w+/g)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
  return broken;
}"""


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_names_stay_whole_and_the_page_fits_the_screen(show, width):
    report = load_test({10: 1, 20: 0.9}, adapters=["summaries", "legal_contracts", LONG_PATH])
    paths = [LONG_PATH, f"{LONG_PATH}/again"]
    both = policies(searched(LONG_PATH, 60, [75, 76]), searched("default", 60, [50, 51]))
    for html in (one_run(report), diff(pair(report, report, paths), paths), both):
        page = show(html, width)
        assert page.tab.evaluate(BROKEN_WORDS) == []
        assert page.tab.evaluate("document.documentElement.scrollWidth") <= width


def test_names_from_users_stay_text(show):
    data = {"type": "jsonl", "path": MARKUP}
    report = load_test({10: 1}, adapters=[MARKUP, "b"], slow=[MARKUP], data=data)
    runs = pair(report, load_test({10: 1}, requests=50), [MARKUP, "b"])
    named = policies(searched(MARKUP, 60, [75]), workload=MARKUP, flags={"--workload": MARKUP})
    for html in (one_run(report), diff(runs, [MARKUP, "b"]), named):
        page = show(html)
        assert MARKUP in page.opening and not page.texts("img, b")


@pytest.fixture
def plan_page(show):
    """Three servers at a recording's speeds, under the plan's policy and under another."""
    report = json.loads((FILES / "plan-report.json").read_text())
    fleet = report["plan"]
    fleet |= {"engine": "as recorded", "gpus": None, "servers": 3, "price": 2.0}
    fleet["next_cheaper"] = fleet["run"] | {"servers": 2, "attainment": 0.5}
    prefill = next(resource for resource in RESOURCES if resource.name == "prefill")
    limit = {"resources": [vars(prefill)], "servers": 2, "scaled": False}
    report |= {"limit": limit, "curve": [fleet], "other_policies": [fleet | {"policy": "llm-d"}]}
    return show(plan.html(report, {}))


def test_a_plan_gives_its_limit_with_the_saving_and_a_remedy(plan_page):
    assert "needs 3 servers (at the recorded speeds)." in plan_page.opening
    assert (
        "The limit is prefill: with prompts computed 2 times as fast, it would need 2 servers,"
        " 1 fewer, which saves 2.00 an hour. Try GPUs with more compute"
    ) in plan_page.opening
    assert plan_page.pairs("#terms")["Passes"].startswith("At least 92% of requests")


def test_equal_points_of_a_chart_all_show(plan_page):
    plan_page.tab.locator("figure").scroll_into_view_if_needed()
    dots = plan_page.tab.locator("circle")
    is_on_top_at_its_edge = """dot => {
        const box = dot.getBoundingClientRect();
        return document.elementFromPoint(box.x + box.width / 2, box.y + 1.5) === dot;
    }"""
    assert [dot.evaluate(is_on_top_at_its_edge) for dot in dots.all()] == [True, True]

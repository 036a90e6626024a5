"""What a report concludes, and what it shows at a terminal."""

import json
from contextlib import nullcontext
from pathlib import PurePath
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from tests.report import made_up
from tests.report.made_up import at_rate, comparison, load_test, pair, searched
from warmroute.cli import main
from warmroute.config.loader import preset_text
from warmroute.report import bench_diff, bench_run, policy_verdict, table, words
from warmroute.report.bench_verdict import UNLIKE
from warmroute.report.capacity import Capacity
from warmroute.report.comparison import caveats
from warmroute.report.stages import Run
from warmroute.sim import tuning
from warmroute.sim.experiment import Point


def said(*policies):
    return " ".join(policy_verdict.conclusion(comparison(*policies)))


def test_misses_that_come_in_one_bunch_are_weaker_evidence_than_scattered_ones():
    perfect = load_test({10: 1}, requests=1000)
    scattered = pair(load_test({10: lambda n: n % 10 == 0}, requests=1000), perfect).conclusion()
    bunched = pair(load_test({10: lambda n: n < 100}, requests=1000), perfect).conclusion()
    assert "10.0 points more" in scattered[0] and "10.0 points more" in bunched[0]
    assert "beyond the noise" in scattered[1] and "within noise" in bunched[1]


def test_a_clear_gap_in_latency_outweighs_one_miss():
    slow, fast = load_test({10: 1}, ttft=0.4, pace=3), load_test({10: lambda n: n == 7}, ttft=0.4)
    assert '"after" is better than "before": its median latency' in pair(slow, fast).conclusion()[0]


def test_a_short_run_does_not_claim_to_know_its_noise():
    runs = pair(load_test({10: 0.5}, requests=20), load_test({10: 1}, requests=20))
    headline, noise = runs.conclusion()
    assert "is ahead of" in headline and "cannot be known" in noise


def test_a_lead_that_turns_round_at_a_lighter_load_is_told():
    runs = pair(load_test({5: 1, 10: 0.5}), load_test({5: 0.5, 10: 1}))
    assert runs.conclusion()[-1].startswith('At 5 requests a second, "before" is better')


def test_capacities_between_the_same_stages_may_be_noise():
    runs = pair(*(load_test({10: 1, 12: 0.5}, capacity=rate) for rate in (10.5, 11)))
    assert "may be noise" in runs.conclusion()[1]


def test_sweeps_without_targets_are_ranked_by_saturation():
    runs = pair(*(load_test({rate: 1}, ttft=None) | {"saturation": rate} for rate in (30, 20)))
    assert runs.conclusion()[0].startswith('"before" is ahead: under a burst it gave 30 answers')


def test_unlike_traffic_is_named():
    runs = pair(load_test({10: 1}), load_test({10: 1}, api={"type": "chat"}))
    assert runs.conclusion() == [UNLIKE, "The traffic's settings differ: api.type."]
    assert not list(runs.warnings())


def test_a_run_of_several_loads_is_judged_at_the_highest_that_passed():
    first, _, beyond = bench_run.conclusion(Run(load_test({5: 1, 10: 0.95, 20: 0.5})))
    assert first.startswith("At 10 requests a second, 95.0% of 200 requests were on target")
    assert "at 20 requests a second, it was 50.0%" in beyond


def test_a_sweep_that_never_passes_says_which_target_it_missed():
    hopeless = Capacity(None, 30, "every rate tried failed")
    found = bench_run.conclusion(Run(load_test({8: 1, 4: 1}, ttft=0.01, capacity=hopeless)))
    assert found[0] == "No capacity was found: every rate tried failed."
    assert found[-1].startswith("At 4/s, 100.0% missed TTFT 10 ms")


VERDICTS = {
    "one seed": ([75], [50], "With one seed, whether that is noise cannot be known"),
    "seeds disagree": ([75, 50, 70], [60, 62, 61], "within noise"),
    "finer than the search": ([51, 51, 51], [50, 50, 50], "within noise"),
    "seeds vary but the lead holds": ([60, 90, 120], [50, 80, 111], "beyond noise"),
    "no capacity for one": ([75, None], [50, 50], "Not ranked, as no capacity was found: a."),
    "tie": ([50], [50], "tie, with a capacity of 50"),
}


@pytest.mark.parametrize(("a", "b", "verdict"), VERDICTS.values(), ids=VERDICTS)
def test_a_policy_s_lead_is_judged_over_seeds(a, b, verdict):
    assert verdict in said(searched("a", 50, a), searched("b", 50, b))


def test_a_policy_that_loses_more_requests_is_not_called_best():
    fast, safe = searched("fast", 50, [75, 76, 74]), searched("safe", 50, [50, 51, 49])
    assert said(fast, safe).startswith("fast is best")
    fast["runs"][0]["lost"] = 450
    assert said(fast, safe).startswith("fast is fastest, but fails more than safe")
    assert "5% of requests failed under fast, and 0% under safe" in said(fast, safe)


def test_policies_with_one_trouble_share_a_warning():
    report = comparison(*(searched(name, 1, [0.0], tpot=0.07) for name in "abc"))
    (warning,) = caveats(report)
    assert warning.startswith("no rate is light enough for a, b and c: under a, at ")


@pytest.mark.parametrize(("failed", "improved"), [(0, True), (3, False)])
def test_tune_keeps_the_given_config_if_the_faster_one_fails_more(failed, improved):
    given = preset_text("llm-d")
    base = SimpleNamespace(seed=1, requests=100)

    def submit(_, text, *rest):
        turns, failures = (1.0, 0) if text == given else (2.0, failed)
        point = Point(**made_up.point(8, 1) | {"throughput": turns, "lost": failures})
        return SimpleNamespace(result=lambda: point)

    search = tuning.Search(base, given, tuning.Space(given, "llm-d"), 1, [2], sessions=8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "workers", lambda *_: nullcontext(SimpleNamespace(submit=submit)))
        tuned = search.run(1, lambda: None)
    assert (tuned.after, tuned.improved, tuned.config != given) == ([2.0], improved, improved)


def test_policies_that_all_pass_at_a_rate_tie():
    assert "a and b tie, with 100.0%" in said(at_rate("a", 5, [1, 1]), at_rate("b", 5, [1, 1]))


def test_the_terminal_gives_both_capacities_first_and_names_the_run_of_a_note(tmp_path):
    for run in made_up.two_sweeps().runs:
        (tmp_path / run.name).mkdir()
        (tmp_path / run.name / "report.json").write_text(json.dumps(run.report))
    paths = [str(tmp_path / name) for name in ("before", "after")]
    result = CliRunner().invoke(main, ["bench", "--diff", *paths], catch_exceptions=False)
    assert result.stdout.startswith('"after" is better: its capacity is 134 requests a second')
    assert 'warning: "before": Stopped early' in result.stderr


def test_a_reader_that_closes_the_pipe_does_not_cost_the_page(tmp_path, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    monkeypatch.setattr(table, "show", closed)
    flags = "round-robin --servers 1 --requests 50 --seeds 1 --rate 1 --jobs 1 --html"
    CliRunner().invoke(main, ["compare", *flags.split(), str(tmp_path / "page")])
    assert "At 1 request a second, round-robin has" in (tmp_path / "page").read_text()


def test_a_narrow_terminal_shows_the_worst_of_200_adapters_with_whole_names(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "COLUMNS": "60", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    run = Run(made_up.many_adapters())
    table.show([], bench_run.tables(run))
    shown = capsys.readouterr().out
    rows = [line for line in shown.splitlines() if "customer-" in line or "(all)" in line]
    assert [row.split()[0] for row in rows[:2]] == ["(all)", "customer-150"]
    assert max(map(len, rows)) <= 60 and "cached" in shown and "190 more rows" in shown


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (("/runs/a/report.json", "/runs/b/report.json"), ("a", "b")),
        (("runs/a", "runs/a/again"), ("a", "a/again")),
        (("a", "a"), ("a (1)", "a (2)")),
    ],
)
def test_runs_are_named_by_where_their_paths_differ(paths, names):
    assert bench_diff.short_names(*map(PurePath, paths)) == names


@given(st.floats(1e-9, 1e15))
def test_a_number_has_three_digits_right_and_no_exponent(value):
    shown = words.number(value)
    assert "e" not in shown and float(shown.replace(",", "")) == pytest.approx(value, rel=0.0051)

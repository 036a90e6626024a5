"""The results as Markdown tables. Each figure is a mean over the seeds that have been measured."""

from statistics import fmean, geometric_mean

SIDES = ("peer", "targets", "no-targets")


def report(results, choices, seeds):
    measured = {}
    for name in choices:
        done = [s for s in seeds if all((name, s, side) in results for side in SIDES)]
        if done:
            measured[name] = {side: [results[name, s, side] for s in done] for side in SIDES}
    ejections = {
        side: sum(
            each["ejections"] + each["at_peer"]["ejections"]
            for sides in measured.values()
            for each in sides[side]
        )
        for side in SIDES
    }
    parts = [
        _table(_capacity_rows(measured, choices)),
        _table(_equal_rate_rows(measured)),
        _table(_minority_rows(measured)),
        _table(_wrong_model_rows(results, choices, seeds)),
        f"Ejections: {', '.join(f'{side} {count}' for side, count in ejections.items())}",
        *(f"Not measured: {name}" for name in choices if name not in measured),
        *(
            f"No figure for {key}: {result['note']}"
            for key, result in results.items()
            if key[0] in choices and key[1] in seeds and "note" in result and result["note"]
        ),
    ]
    return "\n\n".join(parts)


def _capacity_rows(measured, choices):
    yield [
        "Condition",
        "Seeds",
        "Best peer",
        "Its capacity /s",
        "Default ÷ peer",
        "Without targets ÷ peer",
        "Batch tokens: peer, default, without targets",
    ]
    means = {side: [] for side in SIDES[1:]}
    for name, sides in measured.items():
        cells = []
        for side, found in means.items():
            if any(each["rate"] is None or not each["peer_rate"] for each in sides[side]):
                cells.append("not found")
                continue
            ratios = [each["rate"] / each["peer_rate"] for each in sides[side]]
            found.append(fmean(ratios))
            spread = f" ±{(max(ratios) - min(ratios)) / 2:.2f}" if ratios[1:] else ""
            cells.append(f"{found[-1]:.2f}{spread}")
        capacity = f"{fmean(each['rate'] for each in sides['peer']):.3g}"
        sizes = ", ".join(str(choices[name][side]["batch_tokens"]) for side in SIDES)
        yield [name, len(sides["peer"]), choices[name]["peer"]["name"], capacity, *cells, sizes]
    for label, summary in (("**Geometric mean**", geometric_mean), ("**Lowest**", min)):
        cells = [f"{summary(found):.3f}" if found else "" for found in means.values()]
        yield [label, "", "", "", *cells, ""]


def _equal_rate_rows(measured):
    yield ["Peer / default / without targets", "On target, %", "Mean TTFT, s", "P99 TTFT, s"]
    for name, sides in measured.items():
        share = _cell(sides, "on_target", lambda value: f"{100 * value:.1f}")
        times = [_cell(sides, key, "{:.2f}".format) for key in ("mean_ttft", "p99_ttft")]
        yield [name, share, *times]
    if measured:
        gains = [_gains(measured, key) for key in ("mean_ttft", "p99_ttft")]
        yield ["**Times lower than the peer's, geometric mean**", "", *gains]


def _gains(measured, key):
    gains = (
        geometric_mean(_mean(s["peer"], key) / _mean(s[side], key) for s in measured.values())
        for side in SIDES[1:]
    )
    return " / ".join(f"{gain:.2f}" for gain in (1, *gains))


def _minority_rows(measured):
    yield ["Condition", "Requests", "On target, %: peer / default / without targets"]
    groups = {"long_prompts": "prompts over 32k tokens", "rare_adapters": "rarer half of adapters"}
    for key, label in groups.items():
        for name, sides in measured.items():
            if all(each["at_peer"][key] is not None for each in sides["peer"]):
                yield [name, label, _cell(sides, key, lambda value: f"{100 * value:.1f}")]


def _wrong_model_rows(results, names, seeds):
    yield ["On target, %", "Seeds", "`cache-aware`", "Model 3 times too slow", "3 times too fast"]
    for name in names:
        shares = [
            (results[name, seed, "cache-aware"]["at_peer"]["on_target"], *wrong)
            for seed in seeds
            if (wrong := results.get((name, seed, "wrong")))
        ]
        if shares:
            means = (fmean(column) for column in zip(*shares, strict=True))
            yield [name, len(shares), *(f"{100 * mean:.1f}" for mean in means)]


def _mean(seeds, key):
    return fmean(each["at_peer"][key] for each in seeds)


def _cell(sides, key, form):
    return " / ".join(form(_mean(sides[side], key)) for side in SIDES)


def _table(rows):
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([head, "|" + "---|" * (head.count(" | ") + 1), *body])

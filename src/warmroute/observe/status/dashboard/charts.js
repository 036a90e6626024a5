// The row of figures, each with its last few minutes. Where nothing was measured, nothing is drawn.

import { make } from "./dom.js";
import { NONE, age, count, milliseconds, number, percent } from "./format.js";
import { attainmentTone } from "./table.js";

// Points further apart than this many steps have a gap between them: the router was frozen.
const GAP_STEPS = 2.5;
const SHORTEST_SPAN_STEPS = 15;

export function charts(status) {
  const { now } = status;
  const rate = (value) => (value == null ? NONE : `${number(value, value < 10 ? 1 : 0)}/s`);
  const tiles = [
    onTarget(status),
    {
      title: "Requests that ended", value: rate(now.requests_per_second), show: rate,
      note: [
        [`${number(now.failed)} failed`, now.rejected && `${number(now.rejected)} refused`, now.abandoned && `${number(now.abandoned)} abandoned`]
          .filter(Boolean).join(", "),
        now.failed ? "critical" : now.rejected > 0 && "warning",
      ],
      lines: { main: (point) => point.requests_per_second, bad: (point) => point.failures_per_second || null },
    },
    latency("TTFT", "ttft_ms", now, status.ttft_target_ms),
    latency("TPOT", "tpot_ms", now, status.tpot_target_ms),
    {
      title: "Open requests", value: number(now.open), show: number, least: 1,
      note: [`${number(now.waiting)} waiting in the router, ${number(now.stuck)} late`, now.stuck > 0 && "critical"],
      lines: { main: (point) => point.open, faint: (point) => point.waiting || null },
    },
  ];
  return [
    make("div", { class: "tiles" }, tiles.map((each) => tile(each, status))),
    make("p", { class: "caption" },
      `Figures above cover the last ${age(status.now_seconds)}. ` +
      `Tables count ${count(status.total.requests, "request")}: open now, or ended in the last ${age(status.window_seconds)}.`),
  ];
}

function onTarget({ now, ttft_target_ms, tpot_target_ms }) {
  let note = `${number(now.missed)} missed`;
  if (now.attainment == null) note = ttft_target_ms || tpot_target_ms ? "nothing to judge" : "no default targets are set";
  return {
    title: "On target", value: percent(now.attainment), tone: attainmentTone(now.attainment), note: [note],
    show: percent, least: 1, lines: { main: (point) => point.attainment },
  };
}

function latency(name, key, now, target) {
  const { p50, p90 } = now[key];
  return {
    title: `${name}, median`, value: milliseconds(p50), show: milliseconds, target,
    tone: target && p50 > target && "critical",
    note: [p90 == null ? "no streams ended" : `P90 ${milliseconds(p90)}`, target && p90 > target && "warning"],
    lines: { faint: (point) => point[key].p90, main: (point) => point[key].p50 },
  };
}

function tile({ title, value, tone, note: [note, noteTone], lines, show, target, least }, status) {
  const { history, time, step_seconds } = status;
  const values = Object.values(lines).flatMap((line) => history.map(line)).filter((each) => each != null);
  const top = Math.max(least ?? 0, ...values) || 1;
  const span = Math.max(SHORTEST_SPAN_STEPS * step_seconds, time - (history[0]?.time ?? time));
  const x = (at) => (100 - ((time - at) / span) * 100).toFixed(2);
  const y = (height) => (100 - (height / top) * 100).toFixed(2);
  const paths = Object.entries(lines).flatMap(([style, line]) => {
    const runs = unbroken(history, line, GAP_STEPS * step_seconds);
    const trace = (run) => run.map((point) => `${x(point.time)} ${y(line(point))}`).join("L");
    const area = (run) => `M${trace(run)}V100H${x(run[0].time)}Z`;
    return [
      style === "main" && make("path", { class: "area", d: runs.map(area).join("") }),
      make("path", { class: style, d: runs.map((run) => `M${trace(run)}h0`).join("") }),
    ];
  });
  return make("div", { class: "card tile", "data-key": title },
    make("h2", {}, title, target && make("small", {}, `target ${milliseconds(target)}`)),
    make("p", { class: `value ${value === NONE ? "none" : tone || ""}` }, value === NONE ? "No data" : value),
    make("p", { class: `under ${noteTone || ""}` }, note),
    make("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title} over the last ${age(span)}` },
      paths, target && target <= top && make("path", { class: "target", d: `M0 ${y(target)}H100` })),
    make("p", { class: "axis" }, make("span", {}, `last ${age(span)}`), values.length > 0 && make("span", {}, `0 to ${show(top)}`)));
}

// The runs of points that have a value.
function unbroken(points, line, longestGap) {
  const runs = [];
  points.forEach((point, index) => {
    if (line(point) == null) return;
    const before = points[index - 1];
    if (before && line(before) != null && point.time - before.time <= longestGap) runs.at(-1).push(point);
    else runs.push([point]);
  });
  return runs;
}

// One request, explained. The sentences and rankings are the router's, as in `warmroute explain`.

import { chosen, closeRequest, linkToRequest } from "./address.js";
import { make, patch } from "./dom.js";
import { NONE, clock, milliseconds, number, words } from "./format.js";
import { outcome } from "./requests.js";
import { ask } from "./router.js";
import { aside, note, table } from "./table.js";

const STAGES = {
  router: "Waiting in the router", paused: "Paused for room", adapter: "Adapter load", retries: "Failed attempts",
  background: "Waiting for room", prefill: "Queue and prefill", decode: "Decode", server: "On the server",
};
const FIRST_CANDIDATES = 8;

const dialog = document.getElementById("decision");
const body = dialog.querySelector(".body");

const pathOf = (id, arrival) => `debug/decisions/${encodeURIComponent(id)}${arrival && `?${new URLSearchParams({ arrival })}`}`;
const chosenPath = () => pathOf(chosen("request"), chosen("arrival"));

// Shows the request that the address names, or none.
export async function openDecision() {
  const [id, path] = [chosen("request"), chosenPath()];
  if (!id) return dialog.close();
  patch(dialog.querySelector("h2"), [id]);
  patch(body, [note("Asking the router…")]);
  if (!dialog.open) dialog.showModal();
  const children = await ask(path).then(explain, (error) => [note(error.message)]);
  if (path === chosenPath()) patch(body, children);
}

function explain(found) {
  const [opening, ...rest] = found.explanation.sentences;
  const legs = found.attempts.flatMap((attempt) => attempt.legs);
  const isOpen = ["open", "stuck"].includes(found.grade);
  return [
    make("p", { class: "opening" }, opening),
    rest.length > 0 && make("p", { class: "story" }, rest.join(" ")),
    facts(found),
    timeline(found.spent_ms),
    found.explanation.rankings.map(ranking),
    legs.length > 1 && [make("h3", {}, "Calls to servers"), calls(legs)],
    make("p", { class: "foot" },
      make("span", {}, isOpen ? `Still open as of ${clock(Date.now() / 1000)}` : ""),
      make("a", { href: linkToRequest(found) }, isOpen ? "Refresh" : "Link to this request"),
      make("a", { href: pathOf(found.id, found.arrival) }, "All figures as JSON")),
  ];
}

function facts(found) {
  const versus = (word, value, show) => value != null && aside(`${word} ${show(value)}`);
  const rows = {
    Outcome: outcome(found),
    Arrived: clock(found.time),
    Model: found.model || NONE,
    Team: found.team,
    Session: found.session,
    TTFT: [milliseconds(found.ttft_ms), versus("target", found.ttft_target_ms, milliseconds), versus("predicted", found.predicted_ttft_ms, milliseconds)],
    TPOT: [milliseconds(found.tpot_ms), versus("target", found.tpot_target_ms, milliseconds)],
    "Tokens in, out": found.prompt_tokens > 0 && [
      `${number(found.prompt_tokens)}, ${number(found.output_tokens)}`, found.tokens_estimated && aside("estimated")],
    "Cached tokens": [number(found.cached_tokens), versus("predicted", found.predicted_cached_tokens, number)],
    "Computed again": found.recomputed_tokens > 0 && [
      number(found.recomputed_tokens), found.recomputed_estimated && aside("estimated"), versus("about", found.recomputed_ms, milliseconds)],
  };
  return make("dl", {}, Object.entries(rows).map(([name, value]) =>
    value && make("div", {}, make("dt", {}, name), make("dd", {}, value))));
}

function timeline(spent) {
  const stages = Object.entries(spent);
  return stages.length > 0 && [
    make("h3", {}, "Where the time went"),
    make("div", { class: "timeline", "aria-hidden": true }, stages.map(([stage, ms]) => make("i", { class: stage, style: `flex-grow: ${ms}` }))),
    make("ul", { class: "legend" }, stages.map(([stage, ms]) =>
      make("li", {}, make("i", { class: stage }), `${STAGES[stage]} `, make("b", {}, milliseconds(ms))))),
  ];
}

function ranking({ title, rule, columns, rows, has_pick }) {
  const cells = columns.map((name, index) => ({ title: name, figure: index > 1, cell: (row) => row[index] }));
  const options = { key: (row) => row[0], rowClass: (row) => has_pick && row === rows[0] && "picked" };
  const rest = rows.slice(FIRST_CANDIDATES);
  return make("div", { class: "ranking" },
    make("h3", {}, title), make("p", { class: "rule" }, rule),
    table(cells, rows.slice(0, FIRST_CANDIDATES), options),
    rest.length > 0 && make("details", {}, make("summary", {}, `${number(rest.length)} more`), table(cells, rest, options)));
}

function calls(legs) {
  return table([
    { title: "Server", cell: (leg) => leg.endpoint },
    { title: "Stage", cell: (leg) => leg.stage },
    { title: "Outcome", cell: (leg) => words(leg.fault ?? leg.outcome) },
    { title: "Picked at", figure: true, cell: (leg) => milliseconds(leg.picked_ms) },
    { title: "Ended at", figure: true, cell: (leg) => milliseconds(leg.ended_ms) },
  ], legs, { key: (leg) => leg.endpoint });
}

dialog.addEventListener("close", () => !dialog.open && chosen("request") && closeRequest());

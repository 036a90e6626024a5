// The tables of models, teams, servers and adapters.

import { chosen, linkTo, linkToRequests } from "./address.js";
import { make } from "./dom.js";
import { NONE, age, count, milliseconds, naturally, number, percent, words } from "./format.js";
import { aside, attainmentTone, badge, exactly, longTable, matching, meter, note, toned } from "./table.js";

const URGENCY = { critical: 3, warning: 2, notice: 1 };
const STATE_TONES = { in_service: "good", down: "critical", ejected: "critical" };
const ADAPTER_STATES = { ready: "loaded", idle: "not loaded" };
// A smaller fleet is taken in at a glance from its table.
const MAPPED_FROM = 11;
const HOMES_NAMED = 4;

// By name, the troubles of one kind of subject.
function troublesOf(status, subject) {
  const found = new Map();
  for (const trouble of status.troubles.filter((each) => each.subject === subject)) {
    for (const name of trouble.names) found.set(name, [...(found.get(name) ?? []), trouble]);
  }
  return (row) => found.get(row.name) ?? [];
}

const urgency = (troubles) => Math.max(0, ...troubles.map((trouble) => URGENCY[trouble.severity]));
const figure = (title, value, show = (each) => number(each), hint) =>
  ({ title, value, hint, figure: true, cell: (row) => show(value(row), row) });
const bad = (tone) => (value) => toned(number(value), value ? tone : "quiet");
const nameLink = (text, filters) => make("a", { class: "name", href: linkToRequests(filters), title: "See its requests" }, text);

const plain = (value) => toned(number(value), !value && "quiet");

// The six that follow "Requests" add up to it.
const OUTCOMES = [
  figure("Requests", (row) => row.requests, undefined, "Open now, or ended lately"),
  figure("Running", (row) => row.running, plain, "Sent to a server, and not ended"),
  figure("Waiting", (row) => row.waiting, plain, "In the router"),
  figure("Answered", (row) => row.answered, plain),
  figure("Failed", (row) => row.failed, bad("critical"), "The servers or the router failed them, or were too full"),
  figure("Abandoned", (row) => row.abandoned, plain, "The client left before the end"),
  figure("Refused", (row) => row.rejected, bad("warning"), "Over a team's limit, or the client's mistake"),
  figure("On target", (row) => row.attainment, (share) => toned(percent(share), attainmentTone(share)), "Refused requests do not count"),
];

// Those of these states that have any requests, as in "3 failed, 1 refused".
const breakdown = (counts, states) =>
  states.filter((state) => counts[state]).map((state) => `${number(counts[state])} ${state === "rejected" ? "refused" : state}`).join(", ");

export function models(status) {
  const troubles = troublesOf(status, "model");
  const name = (model) => (model.name ? nameLink(model.name, { model: model.name }) : toned("not known", "quiet"));
  const columns = [
    { title: "Model", value: (model) => model.name, cell: name },
    { title: "Servers", cell: (model) => [model.pools.length ? model.pools.map(pool) : NONE, sessions(model.sessions)] },
    ...OUTCOMES,
  ];
  if (!status.models.length) return [note("No server has listed a model.")];
  return longTable("models", columns, status.models, (model) => urgency(troubles(model)) - !model.name);
}

function pool({ role, desired, ready, present }) {
  const tone = ready < (desired ?? 0) || ready < present ? (ready ? "warning" : "critical") : null;
  return make("div", { class: "pool" },
    role !== "both" && `${role}: `,
    toned(`${number(ready)} of ${number(present)} in service`, tone), " ",
    toned(desired == null ? "" : `${number(desired)} desired`, "quiet"));
}

function sessions({ warm, paused, recomputed_tokens: recomputed }) {
  return warm + paused + recomputed > 0 && make("div", { class: "pool sessions" },
    `≈${count(warm, "session")} warm, `, toned(`${number(paused)} paused`, paused ? "warning" : null), " ",
    toned(`≈${count(recomputed, "token")} computed again`, "quiet"));
}

export function teams(status) {
  const troubles = troublesOf(status, "team");
  const columns = [
    { title: "Team", value: (team) => team.name, cell: (team) => (team.name ? nameLink(team.name, { team: team.name }) : toned("no valid key", "quiet")) },
    ...OUTCOMES,
  ];
  return longTable("teams", columns, status.teams, (team) => urgency(troubles(team)) - !team.name);
}

export function servers(status) {
  const troubles = troublesOf(status, "server");
  const has = (server, kind) => troubles(server).some((trouble) => trouble.kind === kind);
  // One that is in service is named by what ails it.
  const ailment = (server) => server.state === "in_service" && troubles(server)[0];
  const state = (server) => (ailment(server) ? ailment(server).kind : words(server.state));
  const tone = (server) => (ailment(server) ? "warning" : STATE_TONES[server.state] ?? "notice");
  const pools = Map.groupBy(status.servers, (server) => `${server.role} ${server.model}`);
  const fullest = (s) => Math.max(...pools.get(`${s.role} ${s.model}`).map((peer) => peer.share ?? 0));
  const columns = [
    { title: "Server", value: (s) => s.name, cell: (s) => [nameLink(s.name, { server: s.name }), aside(s.model)] },
    {
      title: "State", value: state,
      cell: (s) => [badge(state(s), tone(s)), s.state !== "in_service" && s.state_seconds != null && aside(`for ${age(s.state_seconds)}`)],
    },
    status.servers.some((s) => s.role !== "both") && { title: "Role", value: (s) => s.role, cell: (s) => s.role },
    figure("Requests", (s) => s.counts.requests, (all, s) => [number(all), aside(breakdown(s.counts, ["failed", "abandoned", "rejected"]))],
      "A request counts on the last server that was sent to answer it"),
    figure("Share", (s) => s.share, (share, s) => meter(share == null ? null : share / fullest(s), percent(share)),
      "Of the requests of its model and role"),
    figure("Speed", (s) => s.speed, (speed, s) => toned(speed == null ? NONE : `${speed.toFixed(2)}×`, has(s, "slow") && "warning"),
      "Against the median server of its model. Higher is faster."),
    figure("Failures", (s) => s.failures, bad("critical"), "Including those that another server made good"),
    figure("TTFT", (s) => s.ttft_ms, milliseconds, "Median"),
    figure("In flight", (s) => s.in_flight, (open, s) => [number(open), s.stuck > 0 && toned(` (${number(s.stuck)} late)`, "critical")]),
    figure("Queued", (s) => s.queued, undefined, "In the server's own queue"),
    figure("KV in use", (s) => s.kv_usage, percent),
    figure("Cache hits", (s) => s.hit_rate, percent, "Of prompt tokens"),
  ].filter(Boolean);
  const rank = (server) => urgency(troubles(server)) + (tone(server) === "critical");
  const rows = matching(status.servers, chosen("servers"), (s) => [s.name, s.address, s.model, s.role, words(s.state), state(s)]);
  return [
    status.servers.length >= MAPPED_FROM && map(status.servers, state, tone),
    rows.length ? longTable("servers", columns, rows, rank) : note(status.servers.length ? "No server matches." : "The router has no servers."),
    status.serverless.requests > 0 && make("p", { class: "foot", "data-key": "serverless" },
      `${count(status.serverless.requests, "request")} on none of these servers: ` +
      breakdown(status.serverless, ["running", "waiting", "answered", "failed", "abandoned", "rejected"])),
  ];
}

// A square for each server. The table says the same, so keyboards and screen readers skip it.
function map(all, state, tone) {
  return make("div", { class: "map", "data-key": "map", "aria-hidden": true },
    all.toSorted((a, b) => naturally(a.name, b.name)).map((server) => make("a", {
      class: tone(server), href: linkTo({ servers: exactly(server.name) }), tabindex: -1, title: `${server.name}: ${state(server)}`,
    })));
}

export function adapters(status) {
  const state = (adapter) => ADAPTER_STATES[adapter.state] ?? adapter.state;
  const tone = (adapter) => (adapter.error ? "critical" : adapter.state === "ready" ? "good" : adapter.state === "idle" ? null : "notice");
  const columns = [
    { title: "Adapter", value: (a) => a.name, cell: (a) => nameLink(a.name, { model: a.name }) },
    { title: "State", value: state, cell: (a) => badge(state(a), tone(a)) },
    { title: "Loaded on", cell: (a) => [homes(a.servers, a.estimated), a.error && make("p", { class: "reason" }, a.error)] },
    figure("Copies", (a) => a.servers.length),
    figure("In flight", (a) => a.in_flight),
  ];
  const all = status.adapters;
  if (!all.length) return [note("No server lists or runs an adapter.")];
  const loaded = all.filter((adapter) => adapter.servers.length).length;
  const rows = matching(all, chosen("adapters"), (a) => [a.name, state(a), ...a.servers]);
  return [
    make("p", { class: "lead" }, `${count(all.length, "adapter")}, ${number(loaded)} loaded`),
    rows.length ? longTable("adapters", columns, rows, (a) => (a.error ? 2 : a.servers.length ? 1 : 0)) : note("No adapter matches."),
  ];
}

function homes(names, isEstimate) {
  const rest = names.toSorted(naturally);
  const first = rest.splice(0, HOMES_NAMED);
  return make("span", { class: "chips" },
    first.map((name) => make("span", {}, name)),
    rest.length > 0 && make("span", { title: rest.join(", ") }, `${number(rest.length)} more`),
    isEstimate && names.length > 0 && aside("estimated"));
}

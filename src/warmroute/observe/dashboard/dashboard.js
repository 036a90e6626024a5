// Everything from the router goes in as a text node, never as markup.
const byId = (id) => document.getElementById(id);

function make(tag, attributes, ...children) {
  const drawn = ["svg", "path", "text"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const number = (value, digits = 0) =>
  value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits: digits });
const percent = (value) => (value == null ? "–" : `${number(value * 100)}%`);
const cell = (value) => (typeof value === "number" ? number(value, 2) : String(value ?? ""));
const words = (code) => (code ?? "").replaceAll("_", " ");
const faults = (counts) => Object.entries(counts).map(([kind, count]) => `${number(count)} ${words(kind)}`).join(", ");
// Any other state is a failure.
const STATE_STYLES = { in_service: "", on_trial: "aside", unchecked: "aside", asleep: "aside", draining: "aside", removed: "aside" };

function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

function table(columns, rows, rowClass = () => "") {
  const line = (tag, cells, style) => make("tr", { class: style }, ...cells.map((c) => make(tag, {}, c)));
  return make("table", {}, line("th", columns, ""), ...rows.map((row, n) => line("td", row, rowClass(n))));
}

function chart(title, note, history, lines, show, top) {
  const series = lines.map((pick) => history.map((point) => [point.time, pick(point)]).filter((p) => p[1] != null));
  top ??= Math.max(1, ...series.flat().map((p) => p[1]));
  const end = history.at(-1)?.time ?? 0;
  const span = Math.max(30, end - (history[0]?.time ?? 0));
  const place = ([time, value]) => `${296 - ((end - time) / span) * 256} ${90 - (value / top) * 82}`;
  const label = (x, y, anchor, text) => make("text", { x, y, "text-anchor": anchor }, text);
  const paths = series.map((points, n) =>
    make("path", { class: `line${n}`, d: points.length ? `M${points.map(place).join("L")}h0` : "" }));
  return make("div", {},
    make("h2", {}, `${title} ${show(series[0].at(-1)?.[1])}`, make("small", {}, note)),
    make("svg", { viewBox: "0 0 300 104", role: "img", "aria-label": title },
      make("path", { class: "axis", d: "M40 8H296M40 90H296" }), ...paths,
      label(36, 12, "end", show(top).replace(" ms", "")), label(36, 93, "end", "0"),
      label(40, 102, "start", `${number(span)} s ago`), label(296, 102, "end", "now")));
}

function draw({ requests, queues, endpoints, history, recent }) {
  const waiting = Object.entries(queues).map(([name, size]) => `${number(size)} ${name}`);
  const healthy = endpoints.filter((e) => e.healthy).length;
  byId("totals").textContent =
    [`${number(requests)} requests`, `${healthy} of ${endpoints.length} servers healthy`, ...waiting].join(" · ");
  const ms = (value) => (value == null ? "–" : `${number(value)} ms`);
  const latency = (name) => [(p) => p[name].p50, (p) => p[name].p90];
  byId("charts").replaceChildren(
    chart("TTFT", "median; P90 in blue", history, latency("ttft_ms"), ms),
    chart("TPOT", "median; P90 in blue", history, latency("tpot_ms"), ms),
    chart("On target", "if targets are set", history, [(p) => p.attainment], percent, 1),
    chart("Waiting", "in the router", history, [(p) => p.waiting], number));
  byId("servers").replaceChildren(table(
    ["server", "state", "for", "reason", "faults", "in flight", "queued", "KV in use", "cache hits"],
    endpoints.map((e) => [e.name, words(e.state), duration(e.state_seconds), e.trouble ?? "", faults(e.faults),
      number(e.in_flight), number(e.waiting), percent(e.kv_usage), percent(e.hit_rate)]),
    (n) => (STATE_STYLES[endpoints[n].state] ?? "bad")));
  const homes = new Map();
  for (const e of endpoints)
    for (const [name, open] of Object.entries(e.adapters))
      homes.set(name, [...(homes.get(name) ?? []), open == null ? e.name : `${e.name} (${open})`]);
  byId("adapters").replaceChildren(homes.size
    ? table(["adapter", "lives on"], [...homes.keys()].sort().map((name) => [name, homes.get(name).join(", ")]))
    : "None in use.");
  // Rows that moved under the pointer could not be clicked.
  if (byId("recent").querySelector("button:hover")) return;
  byId("recent").replaceChildren(table(
    ["request", "model", "server", "outcome", "held, ms", "TTFT, ms", "TPOT, ms", "prompt tokens", "cached"],
    recent.map((r) => [link(r.id), r.model, r.endpoint ?? "–", r.outcome,
      ...[r.held_ms, r.ttft_ms, r.tpot_ms, r.prompt_tokens, r.cached_tokens].map((value) => number(value))])));
}

function link(id) {
  const button = make("button", {}, id);
  button.onclick = async () => {
    const found = await (await fetch(new URL(`debug/decisions/${encodeURIComponent(id)}`, base))).json();
    byId("explanation").replaceChildren(...(found.error ? [found.error.message] : explain(found)));
    byId("decision").showModal();
  };
  return button;
}

function explain(found) {
  const parts = [
    make("h2", {}, `${found.id}: ${found.model} on ${found.endpoint ?? "no server"}, ${found.outcome}`),
    table(["", "held, ms", "TTFT, ms", "cached tokens"], [
      ["predicted", "", number(found.predicted_ttft_ms), number(found.predicted_cached_tokens)],
      ["actual", number(found.held_ms), number(found.ttft_ms), number(found.cached_tokens)]]),
  ];
  found.attempts.forEach((attempt, index) => {
    for (const [name, profile] of Object.entries(attempt.profiles)) {
      const columns = [...new Set(Object.values(profile.servers).flatMap(Object.keys))];
      const servers = Object.entries(profile.servers);
      parts.push(make("h2", {}, `Attempt ${index + 1}, profile ${name}`), table(
        ["server", ...columns.map((column) => column.replace(/_(ms|misses)$/, ", $1").replaceAll("_", " "))],
        servers.map(([server, facts]) => [server, ...columns.map((column) => cell(facts[column]))]),
        (n) => (servers[n][0] === profile.picks[0] ? "picked" : "")));
    }
    parts.push(table(["leg", "server", "outcome", "fault", "picked at, ms", "ended at, ms"],
      attempt.legs.map((leg) => [leg.stage, leg.endpoint, leg.outcome, words(leg.fault), number(leg.picked_ms), number(leg.ended_ms)])));
  });
  return parts;
}

// Without any password that the address has, which fetch refuses.
const base = location.origin + location.pathname;

async function refresh() {
  try {
    draw(await (await fetch(new URL("debug/overview", base))).json());
    byId("trouble").textContent = "";
  } catch {
    byId("trouble").textContent = "The router does not answer.";
  }
  setTimeout(refresh, 1000);
}
refresh();

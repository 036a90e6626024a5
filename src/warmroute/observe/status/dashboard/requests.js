// The list of requests. The router does the searching, over all that its workers keep.

import { chosen, linkToRequest } from "./address.js";
import { make, patch } from "./dom.js";
import { NONE, clock, estimate, milliseconds, naturally, number, words } from "./format.js";
import { ask } from "./router.js";
import { draw } from "./section.js";
import { aside, badge, note, table } from "./table.js";

export const FILTERS = ["id", "show", "server", "model", "team"];
const [FIRST_ROWS, MORE_ROWS, MOST_ROWS] = [15, 100, 500];
const TONES = { done: "good", open: "notice", slow: "warning", rejected: "warning", stuck: "critical", failed: "critical", abandoned: "critical" };

const section = document.getElementById("requests");
const pause = document.getElementById("pause");
let paused = false;
// Counts the reader's changes of filter, so that an answer to an older one is dropped.
let asked = 0;
let drawn = 0;

export const outcome = (request) => badge(request.grade, TONES[request.grade]);

function turn(request) {
  const notes = [request.paused_ms && `paused ${milliseconds(request.paused_ms)}`, request.recomputed_tokens && "lost its cache"];
  return notes.some(Boolean) && aside(notes.filter(Boolean).join(", "));
}

const COLUMNS = [
  { title: "Request", cell: (r) => make("a", { class: "name id", href: linkToRequest(r), title: r.id }, r.id) },
  { title: "Time", cell: (r) => clock(r.time) },
  { title: "Outcome", cell: (r) => [outcome(r), (["failed", "rejected"].includes(r.grade) || r.outcome === "waiting") && aside(words(r.outcome)), turn(r)] },
  { title: "Model", cell: (r) => make("span", { class: "id", title: r.model }, r.model || NONE) },
  { title: "Team", cell: (r) => r.team ?? NONE },
  { title: "Server", cell: (r) => [r.endpoint ?? NONE, r.retries > 0 && aside(`try ${r.retries + 1}`)] },
  { title: "TTFT", figure: true, cell: (r) => milliseconds(r.ttft_ms) },
  { title: "TPOT", figure: true, cell: (r) => milliseconds(r.tpot_ms) },
  { title: "Total", figure: true, cell: (r) => milliseconds(r.elapsed_ms) },
  { title: "Prompt tokens", figure: true, hint: "≈ marks the router's estimate", cell: (r) => (r.tokens_estimated ? estimate : number)(r.prompt_tokens || null) },
];

// `changed` says that the reader has changed what to list, which even a paused list follows.
export async function refreshRequests(changed = false) {
  const question = changed ? ++asked : asked;
  const limit = Math.min(Number(chosen("requests-rows")) || FIRST_ROWS, MOST_ROWS);
  const query = new URLSearchParams([["limit", limit], ...FILTERS.map((name) => [name, chosen(name).trim()])]);
  let children;
  let failed = false;
  try {
    children = list((await ask(`debug/requests?${query}`)).requests, limit);
  } catch (error) {
    children = [note(error.message)];
    failed = true;
  }
  if (question !== asked) return;
  draw("requests", children, { hold: failed ? "Not refreshed" : reasonToHold(), force: question !== drawn });
  drawn = question;
}

function list(requests, limit) {
  if (!requests.length) {
    const filtered = FILTERS.some(chosen);
    return [note(filtered ? "No request matches. This router keeps only its latest; another replica may have it." : "No requests yet.")];
  }
  const hasTeams = requests.some((request) => request.team);
  const more = make("button", { "data-name": "requests-rows", "data-value": limit + MORE_ROWS }, "Show more");
  return [
    table(COLUMNS.filter((column) => hasTeams || column.title !== "Team"), requests, { key: (request) => request.arrival }),
    requests.length === limit && limit < MOST_ROWS && make("p", { class: "foot" }, make("span", {}, `The latest ${limit}`), more),
  ];
}

// Rows that moved could not be clicked, and a row that left would take the focus with it.
function reasonToHold() {
  if (paused) return "Paused";
  if (document.querySelector("dialog[open]")) return "Paused while a request is open";
  if (section.querySelector("tbody :focus-visible")) return "Paused while a request has the focus";
  return matchMedia("(hover: hover)").matches && section.querySelector("tbody:hover") ? "Paused under the pointer" : "";
}

export function offerFilters({ servers, models, teams }) {
  for (const [name, rows] of Object.entries({ server: servers, model: models, team: teams })) {
    const select = section.querySelector(`select[name=${name}]`);
    const names = [...new Set([chosen(name), ...rows.map((row) => row.name)])].filter(Boolean).sort(naturally);
    const option = (value, text) => make("option", { value, "data-key": value }, text);
    patch(select, [option("", `Any ${name}`), names.map((each) => option(each, each))]);
    if (select.value !== chosen(name)) select.value = chosen(name);
    select.hidden = !names.length;
  }
}

pause.addEventListener("click", () => {
  paused = !paused;
  pause.textContent = paused ? "Resume" : "Pause";
  refreshRequests();
});

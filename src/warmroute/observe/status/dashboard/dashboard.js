// Keeps the page up to date, and makes it plain when it is not.

import { choose, chosen, leaveIfAddressHasToken, onChoice } from "./address.js";
import { charts } from "./charts.js";
import { openDecision } from "./decision.js";
import { patch } from "./dom.js";
import { adapters, models, servers, teams } from "./fleet.js";
import { age, clock } from "./format.js";
import { FILTERS, offerFilters, refreshRequests } from "./requests.js";
import { ask } from "./router.js";
import { draw } from "./section.js";
import { problems, troubles } from "./troubles.js";

const SECTIONS = { troubles, charts, models, teams, servers, adapters };
const RETRY_SECONDS = 2;
// Longer than a step and a timeout together. Data this old means that the computer slept.
const OLD_SECONDS = 8;

const byId = (id) => document.getElementById(id);
const controls = document.querySelectorAll("main [name]");
let status = null;
let updatedAt = null;
// Why the latest refresh failed; empty if it did not.
let failure = "";

function drawAll(force) {
  for (const [id, view] of Object.entries(SECTIONS)) draw(id, view(status), { force });
  byId("teams").hidden = !status.teams.length;
  offerFilters(status);
}

function showFreshness() {
  const seconds = updatedAt && Date.now() / 1000 - updatedAt;
  const cause = failure || (seconds > OLD_SECONDS ? "This page has not refreshed." : "");
  const last = updatedAt ? `Everything below is from ${clock(updatedAt)}, ${age(seconds)} ago.` : "No data has come yet.";
  const isLive = Boolean(updatedAt) && !cause;
  document.body.classList.toggle("live", isLive);
  byId("outage").hidden = !cause;
  // The alert is read aloud when it changes, so the part that ticks stands outside it.
  patch(byId("cause"), [cause]);
  patch(byId("last-update"), [last]);
  byId("freshness").className = `badge ${isLive ? "good" : cause ? "critical" : ""}`;
  patch(byId("freshness"), [isLive ? `Live · ${clock(updatedAt)}` : cause ? "Not live" : "Connecting"]);
  const count = isLive && problems(status).length;
  document.title = `${cause ? "Not live · " : count ? `(${count}) ` : ""}warmroute`;
}

async function refresh() {
  const requests = refreshRequests();
  try {
    status = await ask("debug/status");
    drawAll(false);
    [updatedAt, failure] = [Date.now() / 1000, ""];
  } catch (error) {
    failure = error instanceof TypeError ? "This page cannot show the router's data. Reload it." : error.message;
  }
  showFreshness();
  await requests;
  setTimeout(refresh, 1000 * (status?.step_seconds ?? RETRY_SECONDS));
}

function showChoices() {
  for (const control of controls) {
    if (control.value !== chosen(control.name)) control.value = chosen(control.name);
  }
}

onChoice((changes) => {
  if ("request" in changes) return openDecision();
  if (status) drawAll(true);
  showChoices();
  if ([...FILTERS, "requests-rows"].some((name) => name in changes)) refreshRequests(true);
});
for (const control of controls) control.addEventListener("input", () => choose({ [control.name]: control.value }));

addEventListener("popstate", () => {
  showChoices();
  openDecision();
});

if (!leaveIfAddressHasToken()) {
  showChoices();
  openDecision();
  refresh();
}
setInterval(showFreshness, 1000);
document.addEventListener("visibilitychange", showFreshness);

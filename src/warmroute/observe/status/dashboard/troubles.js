// The top of the page: what is wrong, and since when. The router has put it into words.

import { linkTo, linkToRequests } from "./address.js";
import { make } from "./dom.js";
import { age, clock, count, number } from "./format.js";
import { exactly } from "./table.js";

const SEVERITIES = { critical: "Critical", warning: "Warning", notice: "Notice" };

export const problems = (status) => status.troubles.filter((trouble) => trouble.severity !== "notice");

export function troubles(status) {
  const found = problems(status);
  const tone = found[0]?.severity ?? "good";
  const headline = found.length ? `${count(found.length, "problem")} right now` : "Nothing is wrong";
  return [make("div", { class: `card verdict is-${tone}` },
    make("div", { class: "headline" },
      make("span", { class: "sign", "aria-hidden": true }, found.length ? "!" : "✓"),
      make("div", {}, make("h2", { "aria-live": "polite" }, headline), make("p", {}, summary(status)))),
    status.troubles.length > 0 && list(status.troubles, status.time),
    status.ended.length > 0 && make("details", { "data-key": "ended" },
      make("summary", {}, `${count(status.ended.length, "problem")} ended in the last hour`),
      list(status.ended, status.time)))];
}

function summary({ servers, now, now_seconds, started_at }) {
  const serving = servers.filter((server) => ["in_service", "on_trial"].includes(server.state)).length;
  const traffic = now.requests ? count(now.open, "open request") : `no requests in the last ${age(now_seconds)}`;
  return `${number(serving)} of ${count(servers.length, "server")} in service · ${traffic} · watching since ${clock(started_at)}`;
}

function list(all, now) {
  return make("ul", { "data-key": "list" }, all.map((trouble) =>
    make("li", { "data-key": [trouble.subject, trouble.kind, trouble.names[0]].join() },
      make("span", { class: `badge ${trouble.until ? "" : trouble.severity}` }, SEVERITIES[trouble.severity]),
      make("div", {}, make("strong", {}, trouble.title), " ", make("span", {}, trouble.detail), " ", link(trouble)),
      make("time", {}, trouble.until
        ? `${clock(trouble.since)} to ${clock(trouble.until)}`
        : `since ${clock(trouble.since)} · ${age(now - trouble.since)}`))));
}

// To the place where one would look next.
function link({ subject, kind, names }) {
  const name = names.length === 1 ? names[0] : "";
  const to = (href, text) => make("a", { href }, text);
  if (subject === "adapter") return to(linkTo({ adapters: exactly(name) }, "adapters"), "See adapters");
  if (subject === "server" && !name) return to(linkTo({ servers: "", "servers-sort": "" }, "servers"), "See servers");
  if (subject === "router" && ["keys", "refused"].includes(kind)) return to(linkToRequests({ show: "failed" }), "See requests");
  if (subject === "router" || ["short", "distrust"].includes(kind)) return null;
  const show = ["failing", "refused", "no_server"].includes(kind) ? "failed" : ["late", "stuck"].includes(kind) ? "slow" : "";
  return to(linkToRequests({ [subject]: name, show }), "See requests");
}

// Tables, and the small things that stand in their cells.

import { choose, chosen } from "./address.js";
import { make } from "./dom.js";
import { naturally, number } from "./format.js";

const FIRST_ROWS = 10;
const MORE_ROWS = 100;

// A tone is "good", "notice", "warning", "critical", or none.
export const badge = (text, tone) => make("span", { class: `badge ${tone ?? ""}` }, text);
export const toned = (text, tone) => make("span", { class: tone }, text);
export const note = (...text) => make("p", { class: "note" }, text);
export const aside = (text) => make("small", {}, text);

export const meter = (share, text) =>
  make("span", { class: "meter" }, share != null && make("i", { style: `--share: ${share}` }), make("span", {}, text));

// The limits are those at which the router reports a model.
export function attainmentTone(share) {
  if (share == null) return null;
  return share >= 0.95 ? "good" : share >= 0.8 ? "warning" : "critical";
}

// A column has a `title` and a `cell`. `figure` aligns it right, and `hint` explains it.
// On a phone each row becomes a block, in which a cell shows its column's title.
export function table(columns, rows, { key = (row) => row.name, rowClass = () => null, heading = plainHeading } = {}) {
  const cell = (column, row) =>
    make("td", { class: column.figure && "figure", "data-title": column.title }, column.cell(row));
  return make("div", { class: "scroller", "data-key": "table" }, make("table", {},
    make("thead", {}, make("tr", {}, columns.map(heading))),
    make("tbody", {}, rows.map((row) =>
      make("tr", { "data-key": key(row), class: rowClass(row) }, columns.map((column) => cell(column, row)))))));
}

function plainHeading(column) {
  return make("th", { class: column.figure && "figure", title: column.hint }, column.title);
}

// A table that starts short, and can be sorted by any column that has a `value`.
// Until then, the rows with the highest `urgency` come first.
export function longTable(name, columns, rows, urgency) {
  const [sortName, rowsName] = [`${name}-sort`, `${name}-rows`];
  const descending = chosen(sortName).startsWith("-");
  const sorter = columns.find((column) => column.value && column.title === chosen(sortName).replace(/^-/, ""));
  const order = sorter ? byValue(sorter.value, descending) : (a, b) => urgency(b) - urgency(a);
  const sorted = rows.toSorted((a, b) => order(a, b) || naturally(a.name, b.name));

  function heading(column) {
    if (!column.value) return plainHeading(column);
    const [first, second] = column.figure ? [`-${column.title}`, column.title] : [column.title, `-${column.title}`];
    const next = { [first]: second, [second]: "" }[chosen(sortName)] ?? first;
    const direction = column === sorter && (descending ? "descending" : "ascending");
    return make("th", { class: column.figure && "figure", title: column.hint, "aria-sort": direction },
      make("button", { "data-name": sortName, "data-value": next }, column.title));
  }

  const limit = Number(chosen(rowsName)) || FIRST_ROWS;
  const shown = sorted.slice(0, limit);
  return [table(columns, shown, { heading }), footer(rowsName, shown.length, rows.length)];
}

function footer(rowsName, shown, total) {
  const button = (text, rows) => make("button", { "data-key": text, "data-name": rowsName, "data-value": rows }, text);
  return total > FIRST_ROWS && make("p", { class: "foot", "data-key": "foot" },
    make("span", {}, `${number(shown)} of ${number(total)}`),
    shown < total && button("Show more", shown + MORE_ROWS),
    shown > FIRST_ROWS && button("Show fewer", ""));
}

// Rows without a value come last either way.
function byValue(value, descending) {
  return (a, b) => {
    const [x, y] = [value(a), value(b)];
    if (x == null || y == null) return (x == null) - (y == null);
    return (typeof x === "string" ? naturally(x, y) : x - y) * (descending ? -1 : 1);
  };
}

// Those in whose `texts` every word of the filter occurs. A "quoted" one must be a whole text.
export function matching(rows, filter, texts) {
  const wanted = [...filter.toLowerCase().matchAll(/"([^"]+)"|([^\s"]+)/g)];
  return rows.filter((row) => {
    const own = texts(row).map((text) => text.toLowerCase());
    return wanted.every(([, whole, part]) => own.some((text) => (whole ? text === whole : text.includes(part))));
  });
}

export const exactly = (name) => name && `"${name}"`;

document.addEventListener("click", (event) => {
  const { name, value } = event.target.closest("button[data-name]")?.dataset ?? {};
  if (name) choose({ [name]: value });
});

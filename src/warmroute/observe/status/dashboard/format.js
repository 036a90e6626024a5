// Figures as text. A missing figure is a dash, never a zero.

export const NONE = "–";

export const number = (value, digits = 0) =>
  value == null ? NONE : value.toLocaleString("en", { maximumFractionDigits: digits });

export const estimate = (value) => (value == null ? NONE : `≈${number(value)}`);

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const words = (code) => code.replaceAll("_", " ");

// Only all is 100%, and only none is 0%.
export function percent(share) {
  if (share == null) return NONE;
  if (share > 0 && share < 0.01) return "<1%";
  return `${share < 1 ? Math.min(Math.round(share * 100), 99) : 100}%`;
}

export function milliseconds(ms) {
  if (ms == null) return NONE;
  return ms >= 1000 ? `${number(ms / 1000, 1)} s` : `${number(ms, ms < 10 ? 1 : 0)} ms`;
}

export function age(seconds) {
  if (seconds < 120) return `${number(Math.max(seconds, 0))} s`;
  if (seconds < 7200) return `${number(seconds / 60)} min`;
  return seconds < 172800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86400)} days`;
}

// In the reader's time zone, and with the date unless it is today's.
export function clock(seconds) {
  const date = new Date(seconds * 1000);
  const time = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}

// customer-2 comes before customer-100.
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

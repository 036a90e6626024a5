// Draws a section, unless the reader is using it. A section that is held still says so.

import { hasSelection, patch } from "./dom.js";
import { clock } from "./format.js";

const drawnAt = new Map();

// `hold` is a reason not to draw. `force` draws anyway, since the reader asked for something new.
export function draw(id, children, { hold = "", force = false } = {}) {
  const section = document.getElementById(id);
  const body = section.querySelector(".body");
  const reason = hold || (hasSelection(body) ? "Paused while text is selected" : "");
  if (force || !reason || !drawnAt.has(id)) {
    patch(body, children);
    drawnAt.set(id, Date.now() / 1000);
  }
  patch(section.querySelector(".held"), [reason && `${reason} · as of ${clock(drawnAt.get(id))}`]);
  section.classList.toggle("paused", Boolean(reason));
}

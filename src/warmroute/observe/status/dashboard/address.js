// What the reader has chosen to see. It is kept in the page's address, so that any view is a link.

const listeners = [];

export const chosen = (name) => new URLSearchParams(location.search).get(name) ?? "";

export const onChoice = (listener) => listeners.push(listener);

// Every link of a page that was opened as user:token@host would hold the token. The browser
// remembers it, so the page loads again from an address without it.
export function leaveIfAddressHasToken() {
  const { username, password } = new URL(document.URL);
  if (username || password) location.replace(location.origin + location.pathname + location.search + location.hash);
  return Boolean(username || password);
}

// An empty value removes its name. Opening a request is a step in the history, so Back closes it.
export function choose(changes) {
  const query = new URLSearchParams(location.search);
  const opens = changes.request && !chosen("request");
  for (const [name, value] of Object.entries(changes)) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  const address = new URL(document.URL);
  address.search = query;
  address.hash = "";
  if (opens) history.pushState({ opened: true }, "", address);
  else history.replaceState(history.state, "", address);
  for (const listener of listeners) listener(changes);
}

export function closeRequest() {
  if (history.state?.opened) history.back();
  else choose({ request: "", arrival: "" });
}

// Ids need not be unique, so a link names the request's arrival too.
export const linkToRequest = ({ id, arrival }) => linkTo({ request: id, arrival });

// The address of a link that makes these choices, and then scrolls to a section.
export const linkTo = (changes, section) => `?${new URLSearchParams(changes)}${section ? `#${section}` : ""}`;

// A link to the list of requests, with no filter but these.
export const linkToRequests = (filters) =>
  linkTo({ id: "", show: "", server: "", model: "", team: "", ...filters }, "requests");

// Such links work in a new tab as they are. In this one they need no reload.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='?']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  choose(Object.fromEntries(new URLSearchParams(link.search)));
  const section = document.getElementById(link.hash.slice(1));
  if (!section) return;
  section.scrollIntoView();
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
});

// Asks the router, and names the true cause when that fails.

const TIMEOUT_SECONDS = 4;

// Throws an Error whose message is a sentence for the reader.
export async function ask(path) {
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), TIMEOUT_SECONDS * 1000);
  let reply, text;
  try {
    const headers = { "x-requested-with": "dashboard" };
    reply = await fetch(path, { headers, cache: "no-store", signal: timeout.signal });
    text = await reply.text();
  } catch {
    throw new Error(timeout.signal.aborted
      ? `The router did not answer within ${TIMEOUT_SECONDS} s. It may be frozen or overloaded.`
      : "The router cannot be reached. It may have stopped, or the network is down.");
  } finally {
    clearTimeout(timer);
  }
  const body = parse(text);
  if (reply.ok && body) return body;
  throw new Error(cause(reply.status, body));
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function cause(status, body) {
  if (status === 401) return "The router refused this page's token. Reload the page to give the new one.";
  return body?.error?.message ?? `The answer was not the router's data (status ${status}).`;
}

// Makes and updates nodes. Everything from the router goes in as a text node, never as markup.

const SVG_TAGS = ["svg", "path"];

// Attributes and children that are null or false are left out.
export function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) setAttribute(node, name, value);
  }
  node.append(...present(children));
  return node;
}

// Changes only what differs, so that focus, scroll positions and open details outlive a refresh.
// A child is matched by its data-key, or else by its place among those that have none.
export function patch(parent, children) {
  const old = new Map(withKeys([...parent.childNodes]));
  const nodes = withKeys(present(children).map(asNode)).map(([key, node]) => update(old.get(key), node));
  const wanted = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!wanted.has(node)) node.remove();
  const focused = document.activeElement;
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
  // Moving a node takes its focus away.
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}

export function hasSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function update(old, node) {
  if (old?.nodeName !== node.nodeName) return node;
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  patch(old, [...node.childNodes]);
  return old;
}

function setAttribute(node, name, value) {
  // The content security policy refuses the attribute, but not the property.
  if (name === "style") node.style.cssText = value;
  else node.setAttribute(name, value);
}

function withKeys(nodes) {
  const seen = new Map();
  return nodes.map((node) => {
    const key = node.dataset?.key ?? "";
    seen.set(key, (seen.get(key) ?? 0) + 1);
    return [`${seen.get(key)} ${key}`, node];
  });
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);
const asNode = (child) => (child instanceof Node ? child : document.createTextNode(child));

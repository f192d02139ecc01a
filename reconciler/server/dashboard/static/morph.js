// Makes part of the page equal to a newer copy, and touches only what differs.
// That keeps focus, scroll positions, selections and what has been typed.

export function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.dataset.log) return; // log.js fills it
  if (old.matches("input, select") && old === document.activeElement) return;
  if (old.matches("details")) fresh.open = old.open;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

// A child with an id is paired by it, and any other with the next of its kind.
function morphChildren(old, fresh) {
  const key = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const spare = new Map();
  for (const node of old.childNodes) {
    if (!spare.has(key(node))) spare.set(key(node), []);
    spare.get(key(node)).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const match = spare.get(key(node))?.shift();
    if (match) morph(match, node);
    return match ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();

  // What moves loses its scroll position and focus. So text moves around elements, and they around the focused one.
  const focused = wanted.find((node) => node.contains(document.activeElement));
  let next = old.firstChild;
  for (const node of wanted) {
    while (node instanceof Element && node.parentNode === old && next instanceof Text) next = next.nextSibling;
    if (node === next || node === focused) next = node.nextSibling;
    else old.insertBefore(node, next);
  }
}

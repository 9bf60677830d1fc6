// Build and update elements. Strings only ever become text nodes, so nothing from the cluster is read as markup.

const SVG = "http://www.w3.org/2000/svg";
const handlersOf = new WeakMap();

/** h("a.button", {href}, "text", child, [more]). A null or false child or attribute is left out. */
export function h(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  return fill(document.createElement(tag), classes, parts);
}

export function svg(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  return fill(document.createElementNS(SVG, tag), classes, parts);
}

function fill(element, classes, parts) {
  if (classes.length) element.classList.add(...classes);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  const handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) handlers[name] = value;
    else if (name === "class") element.classList.add(value);
    else if (name === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else element.setAttribute(name, value === true ? "" : value);
  }
  handlersOf.set(Object.assign(element, handlers), handlers);
  element.append(...nodes(parts));
  return element;
}

function nodes(parts) {
  return [parts]
    .flat(Infinity)
    .filter((part) => part != null && part !== false && part !== "")
    .map((part) => (part instanceof Node ? part : document.createTextNode(String(part))));
}

/**
 * Give `parent` these children by changing those that it has, so that focus, selection and scrolling survive.
 * An element with a `data-key` only ever stands for that key, so the focus stays with the thing that it was on.
 */
export function update(parent, ...children) {
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const spare = Map.groupBy(parent.childNodes, kindOf);
  const wanted = nodes(children).map((node) => {
    const present = spare.get(kindOf(node))?.shift();
    if (present) patch(present, node);
    return present ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    // Moving an element takes its focus, so the others move around it.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(present, wanted) {
  if (present.nodeType === Node.TEXT_NODE) {
    if (present.data !== wanted.data) present.data = wanted.data;
    return;
  }
  for (const name of present.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) present.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (present.getAttribute(name) === value) continue;
    if (name === "style") present.style.cssText = value; // The security policy forbids setting the attribute.
    else present.setAttribute(name, value);
  }
  for (const name of Object.keys(handlersOf.get(present))) present[name] = null;
  handlersOf.set(Object.assign(present, handlersOf.get(wanted)), handlersOf.get(wanted));
  update(present, [...wanted.childNodes]);
  if (present.nodeName === "SELECT") present.value = present.querySelector("[selected]")?.value;
}

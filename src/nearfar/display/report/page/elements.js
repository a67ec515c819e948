// Building elements. A string child becomes a text node, so a user's text is never markup.

const byId = (id) => document.getElementById(id);

function updateElement(element, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function createHtml(tag, attributes = {}, ...children) {
  return updateElement(document.createElement(tag), attributes, children);
}

function createSvg(tag, attributes = {}, ...children) {
  return updateElement(document.createElementNS(byId("plan").namespaceURI, tag), attributes, children);
}

function setChildren(id, ...children) {
  byId(id).replaceChildren(...children.flat().filter(Boolean));
}

/** Returns the attributes that an object's box, plan marker and list row share. */
function getObjectAttributes(object, row, className = "") {
  const outcome = { missed: "missed", "false positive": "false" }[object.outcome] ?? "";
  return { "data-row": row, class: `${className} ${outcome}`, style: { "--color": object.color ?? "" } };
}

const getBadgeText = (object, row) => (object.outcome === "missed" ? "✕" : String(object.rank ?? row + 1));

// One scene: its image, its objects, and the relations of the selected object.

// By the relation of another object to the selected one.
const RELATIONS = new Map([
  [-1, { name: "front", heading: "In front of it", labelled: "in front" }],
  [0, { name: "level", heading: "Level with it", labelled: "level" }],
  [1, { name: "behind", heading: "Behind it", labelled: "behind" }],
]);
const OUTCOME_DESCRIPTIONS = {
  missed: "It is labelled, and no reported box is left that fits it at IoU 0.5.",
  "false positive": "No labelled box is left that fits it at IoU 0.5.",
  ignored: "It matches no annotation, but the dataset does not annotate such objects.",
};
let scene;
let pinned = null;
let selected;

function showScene(data) {
  [scene, pinned, selected] = [data, null, undefined];
  setChildren("name", formatSceneName(data));
  setChildren("summary", [data.errors, ...data.summary].filter(Boolean).join(" · "));
  byId("picture").style.setProperty("--aspect-ratio", data.aspect_ratio);
  setChildren(
    "picture",
    data.image && createHtml("img", { src: data.image, alt: formatSceneName(data) }),
    createHtml("div", { id: "shade" }),
    data.objects.map(createBox),
    createSvg("svg", { id: "links" }),
  );
  setChildren("objects", data.objects.map(createObjectButton));
  byId("details").style.minHeight = "";
  drawPlan(data);
  selectObject(null);
}

const formatSceneName = ({ name, frame }) => (frame === null ? name : `${name}, frame ${frame}`);
const formatObjectName = (row) => `${scene.objects[row].label} ${getBadgeText(scene.objects[row], row)}`;
const createBadge = (object, row) => createHtml("span", { class: "badge" }, getBadgeText(object, row));
const formatInset = ({ box: [left, top, right, bottom] }) => `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;

function createBox(object, row) {
  const getArea = ({ box: [left, top, right, bottom] }) => (right - left) * (bottom - top);
  const attributes = getObjectAttributes(object, row, "box");
  Object.assign(attributes.style, {
    inset: formatInset(object),
    // Smaller boxes are stacked on top, so that each can be hovered.
    "z-index": scene.objects.filter((other) => getArea(other) >= getArea(object)).length,
  });
  return createHtml("div", { ...attributes, "aria-hidden": true }, object.outcome !== "missed" && createBadge(object, row));
}

function createRowContent(object, row, last) {
  const cells = [object.depth, last].filter(Boolean);
  return [
    createBadge(object, row),
    createHtml("span", { class: "label" }, object.label),
    ...cells.map((cell) => (typeof cell === "string" ? createHtml("span", { class: "muted" }, cell) : cell)),
  ];
}

function createObjectButton(object, row) {
  const errorCount = findMisorderedPairs(row).size;
  const error = object.outcome ?? (errorCount && `${errorCount} misordered`);
  const className = error && error !== "ignored" ? "muted error" : "muted";
  const last = error && createHtml("span", { class: className }, error);
  return createHtml("button", getObjectAttributes(object, row, "row"), createRowContent(object, row, last));
}

/** Returns the relation of `other` to `row`. Each pair is stored once, in the order of its rows. */
function getPair(other, row) {
  const count = scene.objects.filter(({ outcome }) => outcome !== "missed").length;
  const [a, b] = other < row ? [other, row] : [row, other];
  if (a === b || b >= count) return {};
  const index = a * count - (a * (a + 1)) / 2 + b - a - 1;
  const value = Number(scene.relations[index]) - 1;
  return { relation: RELATIONS.get(other < row ? value : -value), percent: scene.percents[index] };
}

/** Maps the other row of each misordered pair to its labelled relation. */
function findMisorderedPairs(row) {
  const pairs = (scene.misordered ?? []).filter(([a, b]) => a === row || b === row);
  return new Map(pairs.map(([a, b, truth]) => (b === row ? [a, RELATIONS.get(truth)] : [b, RELATIONS.get(-truth)])));
}

function selectObject(row) {
  if (row === selected) return;
  selected = row;
  const pairs = scene.objects.map((_, other) => (row === null ? {} : getPair(other, row)));
  for (const element of byId("scene").querySelectorAll("[data-row]")) {
    const other = Number(element.dataset.row);
    element.classList.remove("selected", "unrelated", "front", "level", "behind");
    if (row !== null) element.classList.add(other === row ? "selected" : (pairs[other].relation?.name ?? "unrelated"));
  }
  setChildren("shade", row !== null && createHtml("div", { style: { inset: formatInset(scene.objects[row]) } }));
  const links = (scene.links ?? []).filter(([, ...ends]) => row === null || ends.includes(row));
  setChildren("links", links.filter(([, , anchor]) => anchor !== null).map(createLinkLine));
  const sentences = links.map(([rule, ...ends]) => {
    const names = ends.filter((end) => end !== null).map(formatObjectName);
    return `Link “${rule}”: ${names.join(" and ")}.`;
  });
  setChildren("details", row === null ? createOverview(sentences) : createDetails(row, pairs, sentences));
  // If the page got shorter, it would scroll under the pointer.
  byId("details").style.minHeight = `${byId("details").offsetHeight}px`;
}

function createLinkLine([, target, anchor]) {
  const [[x1, y1], [x2, y2]] = [target, anchor].map((row) => {
    const [left, top, right, bottom] = scene.objects[row].box;
    return [`${(left + right) / 2}%`, `${(top + bottom) / 2}%`];
  });
  return createSvg("line", { x1, y1, x2, y2 });
}

const createParagraphs = (lines) => lines.filter(Boolean).map((line) => createHtml("p", {}, line));

function createOverview(links) {
  const hint = scene.objects.length
    ? "Point at an object, or reach it with Tab, to see what is in front of it and behind it. A click keeps it selected."
    : "Nothing was detected in this image.";
  const dashed = scene.misordered ? " Dashed boxes are false positives or, in pink, missed objects." : "";
  const absent = scene.image ? "" : " The image was not available.";
  const dropped = (scene.dropped ?? []).map((line) => `Dropped ${line}`);
  return [createHtml("p", { class: "muted" }, hint + dashed + absent), ...createParagraphs([...links, ...dropped])];
}

function createDetails(row, pairs, links) {
  const { label, depth, score, outcome, truth, notes = [] } = scene.objects[row];
  const misordered = findMisorderedPairs(row);
  const createItem = (other) => {
    const [object, { percent }] = [scene.objects[other], pairs[other]];
    return createHtml(
      "li",
      {},
      createHtml("span", { class: "row" }, createRowContent(object, other, percent >= 0 && `${percent}% conf.`)),
      misordered.has(other) && createHtml("span", { class: "error" }, `misordered: labelled ${misordered.get(other).labelled}`),
    );
  };
  const groups = [...RELATIONS.values()].map((relation) => {
    const others = [...pairs.keys()].filter((other) => pairs[other].relation === relation);
    const list = others.length ? createHtml("ul", {}, others.map(createItem)) : createHtml("p", { class: "muted" }, "Nothing");
    const style = { "--columns": Math.min(Math.ceil(others.length / 8), 4) || 1 };
    return createHtml("div", { class: relation.name, style }, createHtml("h4", {}, relation.heading), list);
  });
  const summary = [depth, score && `score ${score}`, outcome].filter(Boolean).join(" · ");
  const labelled = truth && `Labelled: ${[truth.label, truth.depth].filter(Boolean).join(" at ")}.`;
  return [
    createHtml("h4", {}, outcome === "missed" ? label : formatObjectName(row), " ", createHtml("span", { class: "muted" }, summary)),
    ...createParagraphs([OUTCOME_DESCRIPTIONS[outcome], labelled, ...notes, ...links]),
    pairs.some(({ relation }) => relation) && createHtml("div", { class: "groups" }, groups),
  ];
}

function getEventRow({ target }) {
  const element = target.closest("[data-row]");
  return element && Number(element.dataset.row);
}

// Use pointermove, so that a stationary pointer does not override the keyboard's selection.
byId("scene").addEventListener("pointermove", (event) => selectObject(getEventRow(event) ?? pinned));
byId("scene").addEventListener("pointerleave", () => selectObject(pinned));
for (const type of ["click", "focusin"]) {
  byId("scene").addEventListener(type, (event) => {
    if (!event.target.closest("#details")) selectObject((pinned = getEventRow(event)));
  });
}
byId("scene").addEventListener("keydown", (event) => {
  if (event.key === "Escape") selectObject((pinned = null));
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step || getEventRow(event) === null) return;
  event.preventDefault();
  byId("objects").children[getEventRow(event) + step]?.focus();
});

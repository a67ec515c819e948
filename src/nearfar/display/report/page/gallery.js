// Scene navigation. Only the current scene and the visible thumbnails are decoded.

const scenes = JSON.parse(byId("scene-data").textContent);
let filteredIndices = [...scenes.keys()];
let currentIndex = 0;

const thumbnails = scenes.map((data, index) =>
  createHtml(
    "button",
    { tabindex: -1, "data-index": index, title: formatSceneName(data) },
    createHtml("i"),
    createHtml("span", {}, data.frame === null ? data.name.split(/[/\\]/).pop() : `frame ${data.frame}`),
    createHtml("span", { class: "muted" }, data.errors || data.summary[0]),
  ),
);
const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    const { image } = scenes[target.dataset.index];
    if (image) target.firstChild.style.backgroundImage = `url(${image})`;
    visibilityObserver.unobserve(target);
  }
});

function selectScene(index) {
  const [strip, thumbnail] = [byId("strip"), thumbnails[index]];
  const focused = ["strip", "objects"].find((id) => byId(id).contains(document.activeElement));
  updateElement(thumbnails[currentIndex], { tabindex: -1, "aria-current": false }, []);
  updateElement(thumbnail, { tabindex: 0, "aria-current": true }, []);
  currentIndex = index;
  showScene(scenes[index]);
  setChildren("position", `${filteredIndices.indexOf(index) + 1} of ${filteredIndices.length}`);
  const [outer, inner] = [strip, thumbnail].map((element) => element.getBoundingClientRect());
  strip.scrollLeft += Math.min(inner.left - outer.left - 3, 0) + Math.max(inner.right - outer.right + 3, 0);
  if (focused) ((focused === "objects" && byId("objects").firstChild) || thumbnail).focus();
}

function navigateTo(index) {
  if (index === undefined) return;
  selectScene(index);
  history.replaceState(null, "", `#scene-${index + 1}`);
}

const getNeighborIndex = (step) => filteredIndices[filteredIndices.indexOf(currentIndex) + step];

function applyFilter(text) {
  const words = text.toLowerCase().split(/\s+/);
  const matches = scenes.map((data) => {
    const searchText = [formatSceneName(data), ...data.objects.map(({ label }) => label)].join(" ").toLowerCase();
    return words.every((word) => searchText.includes(word));
  });
  thumbnails.forEach((thumbnail, index) => (thumbnail.hidden = !matches[index]));
  filteredIndices = [...scenes.keys()].filter((index) => matches[index]);
  byId("scene").hidden = !filteredIndices.length;
  if (filteredIndices.length) selectScene(matches[currentIndex] ? currentIndex : filteredIndices[0]);
  else setChildren("position", "no match");
}

function followUrlHash() {
  const index = location.hash.match(/^#scene-(\d+)$/)?.[1] - 1;
  if (!filteredIndices.includes(index)) return;
  selectScene(index);
  byId("viewer").scrollIntoView();
}

byId("previous").addEventListener("click", () => navigateTo(getNeighborIndex(-1)));
byId("next").addEventListener("click", () => navigateTo(getNeighborIndex(1)));
byId("filter").addEventListener("input", ({ target }) => applyFilter(target.value));
byId("strip").addEventListener("click", ({ target }) => {
  if (target.closest("button")) navigateTo(Number(target.closest("button").dataset.index));
});
addEventListener("hashchange", followUrlHash);
addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.altKey || event.metaKey || event.target.matches("input, .scroll")) return;
  event.preventDefault();
  navigateTo(getNeighborIndex(step));
});

if (scenes.length) {
  setChildren("strip", thumbnails);
  thumbnails.forEach((thumbnail) => visibilityObserver.observe(thumbnail));
  byId("viewer").hidden = false;
  byId("browser").hidden = scenes.length === 1;
  selectScene(0);
  followUrlHash();
}

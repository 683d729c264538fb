// What the page shows. All of it is kept in the URL, so that Back, a reload and a shared link restore it.

const FIRST_VIEW = {
  gpu: "", library: "",
  tile: [], measure: "stored",
  search: "", columns: "resources", sort: "code_bytes", order: "descending", row: "",
};

function viewIn(hash) {
  const given = new URLSearchParams(hash.slice(1));
  const read = (key) => (Array.isArray(FIRST_VIEW[key]) ? given.getAll(key) : (given.get(key) ?? FIRST_VIEW[key]));
  return Object.fromEntries(Object.keys(FIRST_VIEW).map((key) => [key, read(key)]));
}

function hashOf(wanted) {
  const changed = Object.entries(wanted).filter(([key, value]) => value !== FIRST_VIEW[key]);
  return `#${new URLSearchParams(changed.flatMap(([key, value]) => [value].flat().map((each) => [key, each])))}`;
}

let view = viewIn(location.hash), keyIsHeld = false;
const watchers = [];

// Calls `draw` now, and whenever one of these parts of the view has changed.
function watch(keys, draw) {
  watchers.push({ keys, draw });
  draw();
}

function enter(next) {
  const before = view, differs = (key) => JSON.stringify(before[key]) !== JSON.stringify(next[key]);
  view = next;
  for (const { keys, draw } of watchers) if (keys.some(differs)) draw();
}

function record(method) {
  if (hashOf(view) === hashOf(viewIn(location.hash))) return;
  try {
    history[method](null, "", hashOf(view));
  } catch {
    // A page in a sandboxed frame has no history to write, and works without one.
  }
}

// A step that Back undoes.
function go(changes) {
  enter({ ...view, ...changes });
  record("pushState");
}

// A change too small for a step of its own, such as one more letter of a search.
function amend(changes) {
  enter({ ...view, ...changes });
  // Browsers refuse to write the URL as fast as a key repeats.
  if (!keyIsHeld) record("replaceState");
}

addEventListener("popstate", () => enter(viewIn(location.hash)));
addEventListener("keydown", (event) => (keyIsHeld = event.repeat), true);
addEventListener("keyup", () => {
  if (keyIsHeld) record("replaceState");
  keyIsHeld = false;
});

// A group of buttons that chooses the value of one part of the view.
function choice(group, key, changesFor = (value) => ({ [key]: value })) {
  for (const each of group.children) each.addEventListener("click", () => go(changesFor(each.value)));
  const values = [...group.children].map((each) => each.value);
  const chosen = () => (values.includes(view[key]) ? view[key] : FIRST_VIEW[key]);
  watch([key], () => {
    for (const each of group.children) each.setAttribute("aria-pressed", each.value === chosen());
  });
  return chosen;
}

// What the page shows. All of it is kept in the URL, so that Back, a reload and a shared link restore it.

const FIRST_VIEW = {
  gpu: "", package: "", library: "", libraries: "",
  tile: [], measure: "stored",
  search: "", columns: "resources", sort: "code_bytes", order: "descending", row: "",
  last: "", // "verdict" if that was selected after the kernel in `row`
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

let view = viewIn(location.hash), keyIsHeld = false, lastChanged = null;
const watchers = [];

// Calls `draw` now, and whenever one of these parts of the view has changed.
function watch(keys, draw) {
  watchers.push({ keys, draw });
  draw();
}

function enter(next) {
  const before = view, differs = (key) => JSON.stringify(before[key]) !== JSON.stringify(next[key]);
  view = next;
  keepingFocus(() => {
    for (const { keys, draw } of watchers) if (keys.some(differs)) draw();
  });
}

// A step in the history also has where the reader was, for Back and Forward to return to.
function record(method) {
  const isNew = hashOf(view) !== hashOf(viewIn(location.hash));
  const place = { top: scrollY, focus: selectorOf(document.activeElement) };
  try {
    history[isNew ? method : "replaceState"](place, "", isNew ? hashOf(view) : undefined);
    ownScrolling();
  } catch {
    // A page in a sandboxed frame has no history to write, and works without one.
  }
}

// The browser would put a reloaded page back where it was, and not at what its address names.
function ownScrolling() {
  if (location.hash.length > 1) history.scrollRestoration = "manual";
}

// A step that Back undoes. It is recorded once its caller has scrolled and moved the focus.
function go(changes) {
  record("replaceState");
  enter({ ...view, ...changes });
  lastChanged = Object.keys(changes).join();
  queueMicrotask(() => record("pushState"));
}

// More of the last step, such as one more letter of a search. After any other kind of step, it is one of its own.
function amend(changes) {
  if (Object.keys(changes).join() !== lastChanged) return go(changes);
  enter({ ...view, ...changes });
  // Browsers refuse to write the URL as fast as a key repeats.
  if (!keyIsHeld) queueMicrotask(() => record("replaceState"));
}

// `arrive` scrolls to what an address names, whether it was opened, reloaded or pasted into the open page.
function followHistory(arrive) {
  function start() {
    ownScrolling();
    arrive();
  }
  addEventListener("popstate", ({ state }) => {
    lastChanged = null;
    enter(viewIn(location.hash));
    if (!state) return start();
    scrollTo(0, state.top);
    document.querySelector(state.focus)?.focus({ preventScroll: true });
  });
  start();
}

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

// Starting the page, and the keys that work anywhere on it.

function followTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)"), root = document.documentElement, toggle = byId("theme");
  function apply(dark) {
    root.dataset.theme = dark ? "dark" : "light";
    toggle.textContent = dark ? "Light theme" : "Dark theme";
  }
  system.addEventListener("change", () => apply(system.matches));
  toggle.addEventListener("click", () => apply(root.dataset.theme !== "dark"));
  toggle.hidden = false;
  apply(system.matches);
}

async function readData() {
  const block = byId("data");
  if (block.dataset.encoding === "json") return JSON.parse(block.textContent);
  const text = atob(block.textContent), bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function startSearch() {
  byId("kernels").scrollIntoView();
  byId("search").focus({ preventScroll: true });
}

// Escape undoes one thing: in the section that has the focus if it can, and otherwise in the last section that can.
function undoOne(parts) {
  const focused = parts.filter((part) => part.section.contains(document.activeElement));
  [...focused, ...parts].map((part) => part.undo()).find(Boolean)?.();
}

// A click can zoom or scroll, so the second half of a double click would land on something that was never aimed at.
function ignoreStrayClicks() {
  let aimedAt = null;
  function screen(event) {
    const control = event.target.closest("button, .row"), same = control?.id || control;
    if (event.detail < 2) aimedAt = same;
    if (!aimedAt || same === aimedAt) return;
    event.preventDefault();
    event.stopPropagation();
  }
  for (const kind of ["mousedown", "click"]) addEventListener(kind, screen, true);
}

function show(data) {
  const tree = unpackTree(data.tree);
  document.querySelector("main").hidden = false;
  // With no GPU code there is nothing to zoom to.
  byId("size").hidden = !data.summary.objects;
  showSummary(data, tree);
  const matrix = showMatrix(data.verdicts), treemap = showTreemap(tree, data.summary.targets, showRows);
  // Each part has a `section`. Its `undo` and `arrive` return what to do for Escape and for a link, if anything.
  const kernels = showKernels(data.kernels, treemap), parts = [kernels, treemap, matrix];
  // What was selected last comes before what merely narrows the view.
  const byPriority = () => (view.row && !view.last ? [kernels, matrix, treemap] : [matrix, kernels, treemap]);
  followHistory(() => byPriority().map((part) => part.arrive()).find(Boolean)?.());
  ignoreStrayClicks();

  byId("find").addEventListener("click", startSearch);
  addEventListener("keydown", (event) => {
    const isSlash = event.key === "/" && event.target !== byId("search") && !byId("kernels").hidden;
    if (!isPlainKey(event) || !(isSlash || event.key === "Escape")) return;
    event.preventDefault();
    if (isSlash) startSearch();
    else undoOne(parts);
  });
  document.body.dataset.state = "ready";
}

followTheme();
readData().then(show).catch((error) => {
  byId("subtitle").textContent = `This report cannot be shown: ${error.message}`;
  document.body.dataset.state = "failed";
});

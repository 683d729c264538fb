// The treemap. The view names a tile: one with children is zoomed to, and any other is selected among its siblings.

const GROUP_HEADING = 24;
const LABEL_MARGINS = 17, AMOUNT_WIDTH = 68;
const MEASURES = { stored: "on disk", download: "of the download" };

// Returns a function that names one of these nodes in a given width.
function tileNamer(nodes, weight) {
  const names = nodes.map((node) => node.name);
  if (nodes.some((node) => ["template", "function"].includes(node.kind))) {
    // In a narrow tile, namespaces would leave no room for the name itself.
    const symbols = distinctEndings(names, /::/g);
    return ({ name }, width) => (name.length * 7 < width ? name : symbols.get(name));
  }
  const paths = distinctEndings(names), fit = nameFitter([...paths.values()], byId("map"), weight);
  return ({ name }, width) => fit(paths.get(name), width);
}

function drawTiles(trail, measure, targets, open) {
  const map = byId("map"), whole = trail.at(-1);

  function tilesOf(above, box, make) {
    const nodes = visibleChildren(above.at(-1), measure, box.width * box.height);
    const nameOf = tileNamer(nodes, above === trail ? 600 : 400);
    return layOut(nodes, measure, box).map(([node, place]) => {
      const made = make([...above, node], place);
      made.addEventListener("click", (event) => {
        event.stopPropagation();
        open([...above, node]);
      });
      return decorate(made, node, place, nameOf);
    });
  }

  function decorate(made, node, { x, y, width, height }, nameOf) {
    const group = made.matches(".group");
    made.title = `${node.name}\n${describeSize(node)}\n${formatShare(node[measure], whole[measure])} of this view`;
    made.dataset.step = node.step;
    Object.assign(made.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
    if (width > 44 && height > 24) {
      const room = group ? width > 200 : height > 42 && width > 72;
      const name = nameOf(node, width - LABEL_MARGINS - (group && room ? AMOUNT_WIDTH : 0));
      const amount = room ? element("span", { class: "amount" }, formatSize(node[measure])) : null;
      made.append(element("span", { class: "label" }, element("span", {}, name), amount));
    }
    made.classList.toggle("library", node.kind === "library");
    return node.kind === "overhead" || group ? made : tint(made, targets, node.scope.target);
  }

  function outerTile(steps, { width, height }) {
    const node = steps.at(-1), group = node.children.length > 0 && node.kind !== "rest" && width > 36 && height > 60;
    const label = `${node.name}, ${formatSize(node[measure])}`;
    const inside = { x: 3, y: GROUP_HEADING, width: width - 10, height: height - GROUP_HEADING - 7 };
    const inner = group ? tilesOf(steps, inside, () => element("span", { class: "inner" })) : [];
    return button({ class: group ? "tile group" : "tile", "aria-label": label }, ...inner);
  }

  map.replaceChildren(...tilesOf(trail, { x: 0, y: 0, width: map.clientWidth, height: map.clientHeight }, outerTile));
}

function drawCrumbs(trail, measure, open) {
  const crumbs = trail.map((node, index) => {
    const siblings = (index ? trail[index - 1].children : []).map((each) => each.name);
    const name = distinctEndings([node.name, ...siblings]).get(node.name);
    const current = index === trail.length - 1 ? "location" : null;
    return button({ title: node.name, "aria-current": current, click: () => open(trail.slice(0, index + 1)) }, name);
  });
  const size = `${formatSize(trail.at(-1)[measure])} ${MEASURES[measure]}`;
  byId("crumbs").replaceChildren(...crumbs, element("span", { class: "muted" }, size));
}

function explainTile(node, showRows) {
  const what = {
    template: button({ class: "link", click: showRows }, "Show its kernels"),
    function: "A device function. Kernels call it, and it has no row in the table of kernels.",
  }[node.kind];
  return [element("h3", {}, node.name), element("p", {}, describeSize(node)), what && muted(what)];
}

// Returns, beside what every section does, `filter`: the tile whose kernels the table should show, if any.
function showTreemap(root, targets, showRows) {
  const map = byId("map"), panel = byId("tile");
  while (root.children.length === 1 && root.children[0].children.length) root = root.children[0];
  // Which tiles are folded together depends on the measure.
  const remeasured = (wanted) => ({ measure: wanted, tile: stepsOf(trail().filter((node) => node.kind !== "rest")) });
  const measure = choice(byId("measures"), "measure", remeasured);
  const trail = () => trailOf(root, view.tile, measure());
  const leaf = () => trail().slice(1).find((node) => !node.children.length);
  const selectedTile = () => map.querySelector('[aria-pressed="true"]');

  function open(steps) {
    const node = steps.at(-1), left = trail()[steps.length];
    go({ tile: stepsOf(steps), ...(node.kind === "template" && { search: "", row: "" }) });
    if (node.kind === "template") return showRows();
    // The button that had the focus is gone.
    const focused = selectedTile() ?? [...map.children].find((tile) => tile.dataset.step === left?.step);
    (focused ?? map.firstChild)?.focus({ preventScroll: true });
    if (selectedTile()) reveal(selectedTile(), panel);
    else map.parentNode.scrollIntoView({ block: "nearest" });
  }
  const zoomOut = () => open(trail().slice(0, -1));

  function draw() {
    const selected = leaf(), zoomed = trail().slice(0, selected ? -1 : undefined);
    drawCrumbs(zoomed, measure(), open);
    drawTiles(zoomed, measure(), targets, open);
    for (const tile of map.children) tile.setAttribute("aria-pressed", tile.dataset.step === selected?.step);
    makeTabStop(map, selectedTile() ?? map.firstChild);
    if (!selected) return panel.replaceChildren();
    const [title, ...content] = explainTile(selected, showRows);
    fillPanel(panel, title, zoomOut, ...content);
  }

  watch(["tile", "measure"], draw);
  moveByArrows(map, (tile) => reveal(tile, panel));
  new ResizeObserver(() => keepingFocus(draw)).observe(map);
  return {
    section: byId("size"),
    undo: () => trail().length > 1 && zoomOut,
    arrive: () => trail().length > 1 && (() => byId("size").scrollIntoView()),
    filter: () => trail().slice(1).findLast((node) => ["library", "target", "template"].includes(node.kind)),
  };
}

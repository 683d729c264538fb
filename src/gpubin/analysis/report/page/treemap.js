const SMALLEST_TILE = 500; // square pixels
const GROUP_HEADING = 24;

// `scope` says which library, target and template a tile belongs to.
function unpackTree([name, kind, stored, download, packed], outer = {}) {
  const scope = { ...outer, [kind]: name };
  const node = { name, kind, stored, download, scope, children: packed.map((each) => unpackTree(each, scope)) };
  for (const child of node.children) {
    node.stored += child.stored;
    node.download += child.download;
  }
  return node;
}

// The children that are large enough to see, largest first, and one tile for the rest, which zooms like any other.
function visibleChildren(node, measure, area) {
  const children = node.children.filter((child) => child[measure] > 0).sort((a, b) => b[measure] - a[measure]);
  const tooSmall = children.findIndex((child) => (child[measure] / node[measure]) * area < SMALLEST_TILE);
  // Zooming in must always show some of them, even if all are small.
  const atLeast = tooSmall === 0 || node.kind === "rest" ? Math.ceil(area / SMALLEST_TILE / 8) : 0;
  const kept = Math.max(tooSmall, atLeast);
  if (tooSmall < 0 || children.length - kept < 2) return children;
  const rest = children.slice(kept);
  const sum = (key) => rest.reduce((total, child) => total + child[key], 0);
  const name = `(${formatNumber(rest.length)} smaller)`;
  const folded = { name, kind: "rest", stored: sum("stored"), download: sum("download"), scope: node.scope, children: rest };
  return [...children.slice(0, kept), folded];
}

// The squarified layout: each strip runs along the shorter side, and grows while that makes its tiles squarer.
function layOut(nodes, measure, { x, y, width, height }) {
  const scale = (width * height) / nodes.reduce((total, node) => total + node[measure], 0);
  const areas = nodes.map((node) => node[measure] * scale);
  const boxes = [];
  while (boxes.length < nodes.length) {
    const start = boxes.length, side = Math.min(width, height), upright = width >= height;
    let end = start, sum = 0, best = Infinity, least = Infinity, most = 0;
    for (; end < nodes.length; end++) {
      least = Math.min(least, areas[end]);
      most = Math.max(most, areas[end]);
      const square = ((sum + areas[end]) / side) ** 2;
      const worst = Math.max(most / square, square / least);
      if (worst > best) break;
      best = worst;
      sum += areas[end];
    }
    const depth = sum / side;
    for (let index = start, along = 0; index < end; index++) {
      const length = areas[index] / depth;
      const box = upright ? { x, y: y + along, width: depth, height: length } : { x: x + along, y, width: length, height: depth };
      boxes.push([nodes[index], box]);
      along += length;
    }
    if (upright) [x, width] = [x + depth, width - depth];
    else [y, height] = [y + depth, height - depth];
  }
  return boxes;
}

function showTreemap(tree, targets, showKernelsOf) {
  const map = byId("map");
  while (tree.children.length === 1 && tree.children[0].children.length) tree = tree.children[0];
  let trail = [tree], measure = "stored";

  const shortName = (node) => (node.kind === "library" || !node.scope.library ? baseName(node.name) : node.name);
  const tilesOf = (node, box) => layOut(visibleChildren(node, measure, box.width * box.height), measure, box);

  function place(made, node, box) {
    const size = `${formatSize(node.stored)} on disk, ${formatSize(node.download)} download`;
    made.title = `${node.name}\n${size}\n${formatShare(node[measure], trail.at(-1)[measure])} of this view`;
    Object.assign(made.style, { left: `${box.x}px`, top: `${box.y}px`, width: `${box.width}px`, height: `${box.height}px` });
    if (box.width > 44 && box.height > 24) {
      // In a narrow tile, namespaces would leave no room for the name itself.
      const name = node.kind === "template" && node.name.length * 7 > box.width ? node.name.split("::").pop() : shortName(node);
      const room = made.matches(".group") ? box.width > 170 : box.height > 42 && box.width > 72;
      const amount = room ? element("span", { class: "amount" }, formatSize(node[measure])) : null;
      made.append(element("span", { class: "label" }, element("span", {}, name), amount));
    }
    if (node.kind === "library") made.classList.add("library");
    return node.kind === "overhead" || made.matches(".group") ? made : tint(made, targets, node.scope.target);
  }

  function tile([node, box]) {
    const group = node.children.length > 0 && node.kind !== "rest" && box.width > 36 && box.height > 60;
    const opens = node.children.length > 0 || node.kind === "template";
    const button = element("button", {
      type: "button",
      class: group ? "tile group" : "tile",
      "aria-label": `${node.name}, ${formatSize(node[measure])}`,
      "aria-disabled": opens ? null : true,
      click: () => opens && (node.children.length ? zoom([...trail, node]) : showKernelsOf(node.scope)),
    });
    place(button, node, box);
    if (group) {
      const inside = { x: 3, y: GROUP_HEADING, width: box.width - 10, height: box.height - GROUP_HEADING - 7 };
      button.append(...tilesOf(node, inside).map((each) => place(element("span", { class: "inner" }), ...each)));
    }
    return button;
  }

  function draw() {
    const node = trail.at(-1);
    const crumbs = trail.map((step, index) => {
      const click = () => zoom(trail.slice(0, index + 1));
      const attributes = { type: "button", title: step.name, "aria-current": step === node ? "location" : null, click };
      return element("button", attributes, shortName(step));
    });
    byId("crumbs").replaceChildren(...crumbs, element("span", { class: "muted" }, ` ${formatSize(node[measure])}`));
    for (const button of byId("measures").children) button.setAttribute("aria-pressed", button.value === measure);
    map.replaceChildren(...tilesOf(node, { x: 0, y: 0, width: map.clientWidth, height: map.clientHeight }).map(tile));
  }

  function zoom(steps) {
    trail = steps;
    draw();
    // The button that had the focus is gone.
    (map.firstChild ?? byId("crumbs").firstChild).focus({ preventScroll: true });
  }

  for (const button of byId("measures").children) {
    button.addEventListener("click", () => {
      measure = button.value;
      // Which tiles are folded together depends on the measure.
      trail = trail.filter((step) => step.kind !== "rest");
      draw();
    });
  }
  byId("size").addEventListener("keydown", (event) => {
    if (event.key === "Escape" && trail.length > 1) zoom(trail.slice(0, -1));
  });
  draw();
  new ResizeObserver(draw).observe(map);
}

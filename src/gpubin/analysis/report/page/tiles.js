// The tree of sizes: which tiles a view has, and where they lie.

const SMALLEST_TILE = 500; // square pixels
const SIZES = ["stored", "download", "decoded"];

// `scope` says which library, target and template a tile belongs to. `step` names it in the URL.
function unpackTree([name, kind, stored, download, decoded, packed], outer = {}) {
  const scope = { ...outer, [kind]: name }, children = packed.map((each) => unpackTree(each, scope));
  const node = { name, step: name, kind, stored, download, decoded, scope, children };
  for (const child of children) for (const size of SIZES) node[size] += child[size];
  return node;
}

const largestFirst = (node, measure) =>
  node.children.filter((child) => child[measure] > 0).sort((a, b) => b[measure] - a[measure]);

// One tile for all but the `kept` largest children, which zooms like any other.
function restTile(node, measure, kept) {
  const children = largestFirst(node, measure).slice(kept), name = `(${formatNumber(children.length)} smaller)`;
  const rest = { name, step: `after ${kept}`, kind: "rest", scope: node.scope, children };
  for (const size of SIZES) rest[size] = children.reduce((total, child) => total + child[size], 0);
  return rest;
}

function visibleChildren(node, measure, area) {
  const children = largestFirst(node, measure);
  const tooSmall = children.findIndex((child) => (child[measure] / node[measure]) * area < SMALLEST_TILE);
  // Zooming in must always show some of them, even if all are small.
  const atLeast = tooSmall === 0 || node.kind === "rest" ? Math.ceil(area / SMALLEST_TILE / 8) : 0;
  const kept = Math.max(tooSmall, atLeast);
  if (tooSmall < 0 || children.length - kept < 2) return children;
  return [...children.slice(0, kept), restTile(node, measure, kept)];
}

// The nodes from the root down. A link may have been made for another report, so it is followed as far as it leads.
function trailOf(root, steps, measure) {
  const trail = [root];
  for (const step of steps) {
    const node = trail.at(-1), kept = Number(/^after (\d+)$/.exec(step)?.[1]);
    const next = node.children.find((child) => child.step === step) ?? (kept > 0 && restTile(node, measure, kept));
    if (!next || (next.kind === "rest" && !next.children.length)) break;
    trail.push(next);
  }
  return trail;
}

const stepsOf = (trail) => trail.slice(1).map((node) => node.step);

// Where nothing is compressed, one size says it all.
function describeSize({ stored, download, decoded, scope }) {
  const compressed = scope.target && decoded > stored * 1.01;
  const unpacked = compressed ? `, compressed; ${formatSize(decoded)} uncompressed` : "";
  return `${formatSize(stored)} on disk${unpacked}; ${formatSize(download)} of the download`;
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
      const box = upright
        ? { x, y: y + along, width: depth, height: length }
        : { x: x + along, y, width: length, height: depth };
      boxes.push([nodes[index], box]);
      along += length;
    }
    if (upright) [x, width] = [x + depth, width - depth];
    else [y, height] = [y + depth, height - depth];
  }
  return boxes;
}

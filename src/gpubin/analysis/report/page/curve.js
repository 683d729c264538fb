// A kernel's occupancy at each block size that it can be launched with.

const PLOT = { left: 40, right: 304, top: 8, bottom: 104 }; // inside the view box of the blank chart

function occupancyChart({ points, block: own }) {
  const chart = byId("blank-chart").content.firstElementChild.cloneNode();
  const largest = points.at(-1)[0], widest = Math.ceil(largest / 128) * 128;
  const x = (block) => PLOT.left + ((PLOT.right - PLOT.left) * block) / widest;
  const y = (percent) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * percent) / 100;
  function add(tag, attributes, text = "", parent = chart) {
    const made = parent.appendChild(document.createElementNS(chart.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    made.append(text);
    return made;
  }

  for (const percent of [0, 50, 100]) {
    add("line", { x1: PLOT.left, x2: PLOT.right, y1: y(percent), y2: y(percent) });
    add("text", { x: PLOT.left - 5, y: y(percent) + 4, "text-anchor": "end" }, `${percent}%`);
  }
  for (const block of [0, 1, 2, 3, 4].map((quarter) => (widest * quarter) / 4)) {
    add("text", { x: x(block), y: PLOT.bottom + 15, "text-anchor": "middle" }, block);
  }
  add("polyline", { points: points.map(([block, percent]) => `${x(block)},${y(percent)}`).join(" ") });
  const words = points.map(([block, percent]) => `${block} threads: ${percent}%`);
  points.forEach(([block, percent], index) => {
    const dot = add("circle", { cx: x(block), cy: y(percent), ...(block === own ? { r: 5, class: "own" } : { r: 2.5 }) });
    add("title", {}, words[index], dot);
  });
  chart.setAttribute("aria-label", words.join(", "));
  return element("figure", {}, chart, element("figcaption", { class: "muted" }, "Occupancy by threads in a block"));
}

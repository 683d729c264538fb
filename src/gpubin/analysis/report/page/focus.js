// The keyboard: one Tab stop for a group of buttons, with the arrow keys inside it.

const DIRECTIONS = {
  ArrowLeft: ["x", -1], ArrowRight: ["x", 1], ArrowUp: ["y", -1], ArrowDown: ["y", 1], Home: ["x", -1], End: ["x", 1],
};
// Alt with an arrow is the browser's Back or Forward.
const isPlainKey = (event) => !(event.altKey || event.ctrlKey || event.metaKey);

// The items that lie in line with `from` in one direction, nearest first.
function itemsToward(from, items, [axis, sign]) {
  const [start, end, low, high] = axis === "x" ? ["left", "right", "top", "bottom"] : ["top", "bottom", "left", "right"];
  const own = from.getBoundingClientRect();
  return items
    .map((item) => {
      const box = item.getBoundingClientRect();
      const gap = Math.round(sign > 0 ? box[start] - own[end] : own[start] - box[end]);
      return { item, gap, overlap: Math.min(own[high], box[high]) - Math.max(own[low], box[low]) };
    })
    .filter(({ item, gap, overlap }) => item !== from && gap >= -1 && overlap > 1)
    .sort((a, b) => a.gap - b.gap || b.overlap - a.overlap)
    .map(({ item }) => item);
}

function focusInView(wanted) {
  wanted.focus({ preventScroll: true });
  wanted.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// Finds the element again once its part of the page has been drawn afresh.
function selectorOf(wanted) {
  if (wanted.id || wanted === document.body) return wanted.id ? `#${wanted.id}` : "body";
  return `${selectorOf(wanted.parentNode)} > :nth-child(${[...wanted.parentNode.children].indexOf(wanted) + 1})`;
}

// If drawing removes or hides the control that has the focus, the nearest Tab stop takes it.
function keepingFocus(draw) {
  const had = document.activeElement, around = [];
  for (let outer = had; outer.closest("section"); outer = outer.parentNode) around.push(outer);
  draw();
  if (!around.length || had.offsetParent) return;
  const stops = around.flatMap((outer) => [...outer.querySelectorAll('[tabindex="0"]')]);
  [byId(had.id), ...stops].find((stop) => stop?.offsetParent)?.focus({ preventScroll: true });
}

function makeTabStop(group, wanted) {
  for (const each of group.querySelectorAll("button")) each.tabIndex = each === wanted ? 0 : -1;
}

// `arrived` is told of the button that a key has moved the focus to.
function moveByArrows(group, arrived = () => {}) {
  group.addEventListener("focusin", ({ target }) => target.matches("button") && makeTabStop(group, target));
  group.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(DIRECTIONS, event.key) || !isPlainKey(event)) return;
    const inLine = itemsToward(event.target, [...group.querySelectorAll("button")], DIRECTIONS[event.key]);
    const next = event.key.startsWith("Arrow") ? inLine[0] : inLine.at(-1);
    event.preventDefault();
    if (!next) return;
    event.stopPropagation();
    focusInView(next);
    arrived(next);
  });
}

// Making elements, and writing numbers.

const byId = (id) => document.getElementById(id);

// Every element is made here, and strings become text nodes, so no name from the input is ever parsed as markup.
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else if (value !== null) made.setAttribute(name, value);
  }
  made.append(...children.filter((child) => child !== null));
  return made;
}

const button = (attributes, ...children) => element("button", { type: "button", ...attributes }, ...children);
const muted = (...children) => element("p", { class: "muted" }, ...children);
const styleNumber = (owner, property) => parseFloat(getComputedStyle(owner).getPropertyValue(property));
const formatNumber = new Intl.NumberFormat("en-US").format;
const counted = (count, noun, plural = `${noun}s`) => `${formatNumber(count)} ${count === 1 ? noun : plural}`;

function formatSize(bytes) {
  if (bytes < 1000) return `${bytes} B`;
  for (const unit of ["kB", "MB", "GB", "TB"]) {
    bytes /= 1000;
    if (bytes < 999.95 || unit === "TB") return `${bytes.toFixed(unit === "kB" || unit === "MB" ? 1 : 2)} ${unit}`;
  }
}

function formatShare(part, whole) {
  const percent = (100 * part) / Math.max(whole, 1);
  return `${percent.toFixed(percent < 1 ? 2 : 0)}%`;
}

// A target keeps one colour throughout the page. Neighbours in the list are far apart in hue.
const HUES = [212, 160, 38, 268, 188, 8, 96, 322, 236, 58, 136, 294];

function tint(made, targets, target) {
  const index = targets.indexOf(target);
  if (index >= 0) {
    made.classList.add("tinted");
    made.style.setProperty("--hue", HUES[index % HUES.length]);
  }
  return made;
}

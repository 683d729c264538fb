// Scrolling through a long table. Only the rows in view exist as elements.

const TALLEST = 8e6; // Browsers cap an element's height, so a longer list scrolls faster instead.

// The style sheet sets the height of the rows, and how many are in view.
function rowWindow(total, makeRows) {
  const grid = byId("grid");
  let count = 0, height, slots;
  const hiddenRows = () => Math.max(count - slots, 0);
  const step = () => Math.min(height, TALLEST / hiddenRows());
  const first = () => Math.max(0, Math.min(Math.round(grid.scrollTop / step()), hiddenRows()));

  function draw() {
    byId("rows").replaceChildren(...makeRows(first(), first() + Math.min(slots, count)));
  }

  function resize(wanted = count) {
    [count, height, slots] = [wanted, styleNumber(grid, "--row-height"), Math.min(total, styleNumber(grid, "--rows"))];
    grid.style.height = byId("window").style.height = `${slots * height + byId("head").offsetHeight}px`;
    byId("spacer").style.height = `${hiddenRows() * step()}px`;
    grid.setAttribute("aria-rowcount", count + 1);
    draw();
  }

  function scrollTo(index) {
    grid.scrollTop = Math.min(Math.max(first(), index - slots + 1), index) * step();
    draw();
  }

  grid.addEventListener("scroll", draw);
  addEventListener("resize", () => resize());
  return { resize, scrollTo, draw, first, slots: () => slots };
}

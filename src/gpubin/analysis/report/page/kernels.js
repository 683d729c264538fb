const ROW_HEIGHT = 28; // as in the style sheet
const ROWS_SHOWN = 16;
const TALLEST = 8e6; // Browsers cap an element's height, so a longer list scrolls faster instead.
const COLUMNS = {
  name: "Kernel", target: "Target", library: "Library",
  registers: "Registers", stack_bytes: "Stack", spills: "Spills", shared_bytes: "Shared", code_bytes: "Code",
};
const DETAILS = {
  registers: "registers", scalar_registers: "scalar registers", accumulator_registers: "accumulator registers",
  stack_bytes: "bytes of stack", spills: "spilled registers", shared_bytes: "bytes of shared memory",
  param_bytes: "bytes of parameters", code_bytes: "bytes of code", max_threads: "threads at most",
};

// Each word is looked for once in each distinct text, not once in each row.
function kernelMatcher(kernels) {
  const { columns } = kernels;
  let texts = null;
  return (query, scope) => {
    const tests = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
      texts ??= [kernels.names.map((name, index) => `${name} ${kernels.symbols[index]}`), kernels.targets, kernels.libraries]
        .map((table) => table.map((text) => text.toLowerCase()));
      const [name, target, library] = texts.map((table) => table.map((text) => text.includes(word)));
      return (row) => name[columns.name[row]] || target[columns.target[row]] || library[columns.library[row]];
    });
    if (scope) {
      tests.push((row) =>
        kernels.tile_of_library[columns.library[row]] === scope.library &&
        kernels.targets[columns.target[row]] === scope.target &&
        kernels.templates[kernels.template_of_name[columns.name[row]]] === scope.template);
    }
    return (row) => tests.every((test) => test(row));
  };
}

// Unknown values come last in either direction.
function sortedRows(values, direction) {
  const keys = Float64Array.from(values, (value) => (value === null ? Number.MAX_VALUE : value * direction));
  return Array.from(values.keys()).sort((a, b) => keys[a] - keys[b]);
}

// Only the rows in view exist as elements. Returns a function that narrows the table to one tile of the treemap.
function showKernels(kernels) {
  const { columns } = kernels;
  const grid = byId("grid"), total = columns.name.length, matcher = kernelMatcher(kernels);
  const tables = { name: kernels.names, target: kernels.targets, library: kernels.libraries };
  const slots = Math.min(total, ROWS_SHOWN);
  let sorted = [], shown = [], scope = null, selected = -1;

  const hiddenRows = () => Math.max(shown.length - slots, 0);
  const step = () => Math.min(ROW_HEIGHT, TALLEST / hiddenRows());
  const firstRow = () => Math.max(0, Math.min(Math.round(grid.scrollTop / step()), hiddenRows()));

  function cell(key, row) {
    const value = columns[key][row];
    if (key in tables) {
      const text = tables[key][value];
      return element("span", { role: "gridcell", title: text }, key === "library" ? baseName(text) : text);
    }
    const grows = key === "stack_bytes" && columns.dynamic_stack[row];
    const notable = grows || (value > 0 && (key === "stack_bytes" || key === "spills"));
    const text = value === null ? "–" : formatNumber(value) + (grows ? "+" : "");
    return element("span", { role: "gridcell", class: notable ? "notable" : value ? null : "muted" }, text);
  }

  function draw() {
    const first = firstRow();
    const rows = shown.slice(first, first + slots).map((row, offset) => {
      const index = first + offset;
      const attributes = { class: "row", role: "row", "aria-rowindex": index + 2, "aria-selected": index === selected };
      return element("div", { ...attributes, click: () => select(index) }, ...Object.keys(COLUMNS).map((key) => cell(key, row)));
    });
    byId("rows").replaceChildren(...(rows.length ? rows : [element("p", { class: "muted" }, "No kernel matches.")]));
  }

  function select(index) {
    selected = Math.max(0, Math.min(index, shown.length - 1));
    const row = shown[selected], name = kernels.names[columns.name[row]], symbol = kernels.symbols[columns.name[row]];
    const known = Object.keys(DETAILS).filter((key) => columns[key][row] !== null);
    const facts = known.map((key) => `${formatNumber(columns[key][row])} ${DETAILS[key]}`);
    if (columns.dynamic_stack[row]) facts.push("stack grows at run time");
    byId("kernel").replaceChildren(
      element("p", { class: "code" }, name),
      ...(symbol === name ? [] : [element("p", { class: "code muted" }, symbol)]),
      element("p", {}, `${kernels.targets[columns.target[row]]} in ${kernels.libraries[columns.library[row]]}`),
      element("p", { class: "muted" }, facts.join(" · ")),
    );
    grid.scrollTop = Math.min(Math.max(firstRow(), selected - slots + 1), selected) * step();
    draw();
  }

  function filter() {
    shown = sorted.filter(matcher(byId("search").value, scope));
    selected = -1;
    byId("kernel").replaceChildren();
    byId("scope").hidden = !scope;
    byId("count").textContent = (shown.length < total ? `${formatNumber(shown.length)} of ` : "") + counted(total, "kernel");
    byId("spacer").style.height = `${hiddenRows() * step()}px`;
    grid.setAttribute("aria-rowcount", shown.length + 1);
    grid.scrollTop = 0;
    draw();
  }

  function sortBy(key) {
    const head = byId(`sort-${key}`).parentNode, before = head.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : key in tables;
    for (const each of byId("head").children) each.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    sorted = sortedRows(columns[key], ascending ? 1 : -1);
    filter();
  }

  function narrow(wanted) {
    scope = wanted;
    if (scope) {
      byId("scope").textContent = `✕ ${scope.template} · ${scope.target} · ${baseName(scope.library)}`;
      byId("search").value = "";
      byId("kernels").scrollIntoView();
    }
    filter();
    (scope ? grid : byId("search")).focus({ preventScroll: true });
  }

  for (const [key, label] of Object.entries(COLUMNS)) {
    const title = key.endsWith("_bytes") ? "In bytes" : null;
    const button = element("button", { type: "button", id: `sort-${key}`, title, click: () => sortBy(key) }, label);
    byId("head").append(element("span", { role: "columnheader" }, button));
  }
  byId("kernels").hidden = !total;
  byId("window").style.height = `${(slots + 1) * ROW_HEIGHT}px`;
  // A horizontal scroll bar takes its room from the grid, and would hide half of the last row.
  const fit = () => (grid.style.height = `${(slots + 1) * ROW_HEIGHT + grid.offsetHeight - grid.clientHeight}px`);
  addEventListener("resize", fit);
  byId("search").addEventListener("input", filter);
  byId("scope").addEventListener("click", () => narrow(null));
  grid.addEventListener("scroll", draw);
  grid.addEventListener("keydown", (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1, PageDown: slots, PageUp: -slots, End: total, Home: -total }[event.key];
    if (move && shown.length) {
      event.preventDefault();
      select((selected < 0 ? firstRow() - 1 : selected) + move);
    }
  });
  sortBy("code_bytes");
  fit();
  return narrow;
}

// The table of kernels.

function showRows() {
  byId("kernels").scrollIntoView();
  byId("grid").focus({ preventScroll: true });
}

function showKernels(kernels, treemap) {
  const { columns } = kernels, total = columns.name.length, grid = byId("grid"), panel = byId("kernel");
  columns.occupancy = columns.curve.map((_, row) => curveOf(kernels, row)?.percent ?? null);
  const matcher = searcher(kernels), cellsOf = cellMaker(kernels), group = choice(byId("groups"), "columns");
  const numbers = () => Object.keys(NUMBER_COLUMNS[group()]);
  const sortKey = () => (Object.hasOwn(ALL_COLUMNS, view.sort) ? view.sort : FIRST_VIEW.sort);
  const order = () => (view.order === "ascending" ? "ascending" : "descending");
  let sorted = [], sortedBy = null, shown = [], selected = -1;

  const table = rowWindow(total, (start, end) => cellsOf(shown.slice(start, end), numbers()).map((cells, offset) => {
    const index = start + offset;
    const attributes = { class: "row", role: "row", "aria-rowindex": index + 2, "aria-selected": index === selected };
    return element("div", { ...attributes, click: () => select(index) }, ...cells);
  }));
  const revealSelected = () => reveal(grid.querySelector('[aria-selected="true"]'), panel);

  function select(index, move = go) {
    const within = Math.max(0, Math.min(index, shown.length - 1));
    move({ row: String(shown[within]), last: "" });
    table.scrollTo(within);
    revealSelected();
  }

  function deselect() {
    go({ row: "" });
    focusInView(grid);
  }

  function sortBy(key) {
    const ascending = key === sortKey() ? order() === "descending" : key in TEXT_COLUMNS;
    go({ sort: key, order: ascending ? "ascending" : "descending", row: "" });
    byId(`sort-${key}`).focus({ preventScroll: true });
  }

  function drawHead() {
    const keys = [...Object.keys(TEXT_COLUMNS), ...numbers()];
    const cells = keys.map((key) => headingCell(key, key === sortKey() ? order() : null, () => sortBy(key)));
    byId("head").replaceChildren(...cells);
    makeTabStop(byId("head"), byId(`sort-${sortKey()}`) ?? byId("sort-name"));
  }

  function filter() {
    if (sortedBy !== `${sortKey()} ${order()}`) sorted = sortedRows(columns[sortKey()], order() === "ascending" ? 1 : -1);
    sortedBy = `${sortKey()} ${order()}`;
    const tile = treemap.filter(), found = sorted.filter(matcher(view.search));
    const inTile = (rows) => (tile ? rows.filter(tileTest(kernels, tile.scope)) : rows);
    shown = inTile(found);
    if (byId("search").value !== view.search) byId("search").value = view.search;
    showFilter(tile, tile?.kind === "template" && describeFamily(tile, inTile(sorted), columns.code_bytes));
    showCount(shown, total, found.length, describeCode(shown, columns.code_bytes));
    grid.scrollTop = 0;
    table.resize(shown.length);
  }

  function explain() {
    selected = view.row ? shown.indexOf(Number(view.row)) : -1;
    if (selected < 0) {
      panel.replaceChildren();
      return table.draw();
    }
    const [title, ...content] = explainKernel(kernels, shown[selected]);
    fillPanel(panel, title, deselect, ...content);
    table.scrollTo(selected);
  }

  function dropFilter() {
    go({ tile: [], row: "" });
    byId("search").focus({ preventScroll: true });
  }

  byId("kernels").hidden = byId("find").hidden = !total;
  watch(["columns", "sort", "order"], drawHead);
  watch(["tile", "search", "sort", "order"], filter);
  watch(["tile", "search", "sort", "order", "columns", "row"], explain);
  moveByArrows(byId("head"));
  for (const id of ["scope", "elsewhere"]) byId(id).addEventListener("click", dropFilter);
  byId("search").addEventListener("input", ({ target: { value } }) => {
    (view.search && value ? amend : go)({ search: value, row: "" });
  });
  grid.addEventListener("keydown", (event) => {
    const page = table.slots();
    const move = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: total, Home: -total }[event.key];
    if (!move || !shown.length || !isPlainKey(event)) return;
    event.preventDefault();
    grid.focus({ preventScroll: true });
    if (selected < 0) select(table.first() - 1 + move);
    else select(selected + move, amend);
  });
  const isChanged = (key) => view[key] !== FIRST_VIEW[key];
  const isNarrowed = () => treemap.filter()?.kind === "template" || ["search", "sort", "order", "columns"].some(isChanged);
  return {
    section: byId("kernels"),
    undo: () => (selected >= 0 && deselect) || (view.search && (() => go({ search: "" }))),
    arrive: () => (selected >= 0 && (() => (showRows(), revealSelected()))) || (isNarrowed() && showRows),
  };
}

function showFilter(tile, totals) {
  byId("family").hidden = !tile;
  if (!tile) return;
  const { template, target, library } = tile.scope;
  const names = [template?.split("::").pop(), target, library.split(/[/!](?=.)/).pop()];
  byId("scope").textContent = `✕ ${names.filter(Boolean).join(" · ")}`;
  byId("totals").replaceChildren(totals ? labelledLines(totals) : "");
}

// `anywhere` counts the kernels that match the search, whichever tile they are in.
function showCount(shown, total, anywhere, code) {
  const part = shown.length < total ? `${formatNumber(shown.length)} of ` : "";
  byId("count").textContent = part + counted(total, "kernel");
  byId("code").textContent = code;
  byId("nothing").hidden = shown.length > 0;
  byId("elsewhere").hidden = !anywhere;
  byId("elsewhere").textContent = `Show the ${counted(anywhere, "match", "matches")} outside this tile`;
}

// The table of verdicts: a row for each package and library, and a column for each GPU.

const WORST_FIRST = ["none", "partial", "unknown", "jit", "native"];
const NO_VERDICT = { gpu: "", package: "", library: "" };
const selectedVerdict = () => byId("matrix").querySelector('[aria-pressed="true"]');

function selectVerdict(wanted, move = go) {
  move({ ...NO_VERDICT, ...wanted, last: view.row && "verdict" });
  revealVerdict();
}

function revealVerdict() {
  selectedVerdict().focus({ preventScroll: true });
  reveal(selectedVerdict(), byId("reason"));
}

// A library can have several on one GPU. The worst comes first.
function cellsOfLibrary({ cells }, library) {
  const rank = (cell) => WORST_FIRST.indexOf(cell.verdict) + (cell.decides ? 0 : WORST_FIRST.length);
  return cells.filter((cell) => cell.library === library).sort((a, b) => rank(a) - rank(b));
}

// Libraries that need attention lead, since the list can be long.
function librariesInOrder(columns) {
  const cells = columns.flatMap((column) => column.cells), weights = new Map(cells.map((cell) => [cell.library, 0]));
  for (const { library, verdict } of cells.filter((cell) => cell.decides)) {
    weights.set(library, (weights.get(library) || 1) + (verdict !== "native"));
  }
  return [...weights.keys()].sort().sort((a, b) => weights.get(b) - weights.get(a));
}

const dependsOnBuild = (column, subject) => assumedBuilds(column, subject).some((cell) => hasWorseRival(column, cell));

function verdictCell(name, wanted, found, isQualified) {
  if (!found) return element("td", { class: "muted", title: "No code for this vendor" }, "–");
  const { verdict } = found, aside = found.decides === false;
  const classes = ["verdict", verdict, aside && "aside", isQualified && "qualified"].filter(Boolean).join(" ");
  const remark = aside ? ", does not count" : isQualified ? ", with a condition" : "";
  const label = `${name} on ${wanted.gpu}: ${verdict}${remark}`;
  const made = button({ class: classes, "aria-label": label, click: () => selectVerdict(wanted) }, verdict);
  Object.assign(made.dataset, NO_VERDICT, wanted);
  return element("td", {}, made);
}

function fillMatrix(columns, libraries, isInstalled) {
  const row = (title, label, cellOf) =>
    element("tr", {}, element("th", { scope: "row", title }, ...label), ...columns.map(cellOf));
  const all = isInstalled ? "All packages" : "All libraries";
  const whole = row(null, [element("b", {}, all)], (column) =>
    verdictCell(all, { gpu: column.gpu }, column, dependsOnBuild(column, column)));

  const names = new Set(columns.flatMap((column) => column.packages.map(({ name }) => name)));
  const packageRows = [...names].map((name) => row(null, [element("b", {}, name)], (column) => {
    const found = column.packages.find((one) => one.name === name);
    const isQualified = found && (found.remark || dependsOnBuild(column, found));
    return verdictCell(name, { gpu: column.gpu, package: name }, found, isQualified);
  }));

  const endings = distinctEndings(libraries);
  const libraryRows = libraries.map((library) => {
    const ending = endings.get(library);
    const folder = element("span", { class: "folder muted" }, library.slice(0, -ending.length));
    const words = ending.split(/(?<=[_/])/).flatMap((word) => [word, element("wbr")]);
    return row(library, [folder, ...words], (column) =>
      verdictCell(library, { gpu: column.gpu, library }, cellsOfLibrary(column, library)[0]));
  });

  const heads = columns.map(({ gpu, target }) => element("th", { scope: "col" }, gpu, element("small", {}, target)));
  byId("matrix").append(
    element("thead", {}, element("tr", {}, element("th", { scope: "row" }), ...heads)),
    element("tbody", {}, whole, ...packageRows),
    element("tbody", { id: "libraries" }, ...libraryRows),
  );
}

// Phones show no scroll bar, so two buttons say how many GPUs lie out of sight.
function showHiddenGpus() {
  const scroller = byId("matrix-scroll"), [corner, ...heads] = scroller.querySelectorAll("thead th");
  const room = () => scroller.clientWidth - corner.offsetWidth;
  function update() {
    const { right: start } = corner.getBoundingClientRect(), boxes = heads.map((head) => head.getBoundingClientRect());
    const before = boxes.filter((box) => box.left < start - 8).length;
    const after = boxes.filter((box) => box.right > start + room() + 8).length;
    Object.assign(byId("gpus-before"), { hidden: !before, textContent: `← ${counted(before, "more GPU")}` });
    Object.assign(byId("gpus-after"), { hidden: !after, textContent: `${counted(after, "more GPU")} →` });
    byId("more-gpus").hidden = !before && !after;
  }
  byId("gpus-before").addEventListener("click", () => scroller.scrollBy(-0.8 * room(), 0));
  byId("gpus-after").addEventListener("click", () => scroller.scrollBy(0.8 * room(), 0));
  scroller.addEventListener("scroll", update);
  new ResizeObserver(update).observe(scroller);
  update();
}

function showMatrix({ gpus: columns, causes, not_judged: notJudged, is_installed: isInstalled }) {
  const table = byId("matrix"), panel = byId("reason"), libraries = librariesInOrder(columns);
  // An environment has dozens of libraries, which would push the causes off the screen.
  const isFolded = () => isInstalled && !view.libraries && !view.library;

  function close() {
    const cell = selectedVerdict();
    go({ ...NO_VERDICT, last: "", libraries: isInstalled && !isFolded() ? "shown" : "" });
    focusInView(cell);
  }

  function explanation(column) {
    if (view.library) return explainLibrary(column, cellsOfLibrary(column, view.library));
    if (view.package) return explainPackage(column, column.packages.find(({ name }) => name === view.package));
    return explainGpu(column, isInstalled);
  }

  function draw() {
    const isSelected = ({ dataset }) => Object.keys(NO_VERDICT).every((key) => dataset[key] === view[key]);
    for (const cell of table.querySelectorAll("button")) cell.setAttribute("aria-pressed", isSelected(cell));
    byId("libraries").hidden = isFolded();
    byId("unfold").textContent = `${isFolded() ? "Show" : "Hide"} the ${counted(libraries.length, "library", "libraries")}`;
    byId("aside").hidden = isFolded() || !table.querySelector(".aside");
    const stop = selectedVerdict() ?? table.querySelector('tbody:not([hidden]) [tabindex="0"]');
    makeTabStop(table, stop ?? table.querySelector("button"));
    if (!selectedVerdict()) return panel.replaceChildren();
    const [title, ...content] = explanation(columns.find(({ gpu }) => gpu === view.gpu));
    fillPanel(panel, title, close, ...content);
  }

  byId("gpus").hidden = !columns.length;
  byId("code-alone").hidden = isInstalled;
  byId("unfold").parentNode.hidden = !isInstalled || !libraries.length;
  byId("unfold").addEventListener("click", () => go(isFolded() ? { libraries: "shown" } : { libraries: "", library: "" }));
  byId("not-judged").append(...notJudged.map((words) => element("p", { class: "note" }, `Not judged: ${words}.`)));
  showCauses(causes);
  fillMatrix(columns, libraries, isInstalled);
  byId("qualified").hidden = !table.querySelector(".qualified");
  showHiddenGpus();
  watch([...Object.keys(NO_VERDICT), "libraries"], draw);
  moveByArrows(table, ({ dataset }) => selectedVerdict() && selectVerdict({ ...dataset }, amend));
  table.addEventListener("keyup", ({ key, target }) => key === "Tab" && reveal(target, panel));
  return {
    section: byId("gpus"),
    undo: () => selectedVerdict() && close,
    arrive: () => selectedVerdict() && revealVerdict,
  };
}

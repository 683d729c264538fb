const MEANINGS = {
  native: "loads compiled code",
  jit: "loads after the driver compiles it",
  partial: "only some of the code loads",
  none: "does not load",
  unknown: "it is not known whether it loads",
};

function showMatrix(data) {
  const gpus = data.summary.runs_on;
  byId("gpus").hidden = !gpus.length;
  let chosen = null;

  function explain(button, library, cell) {
    chosen?.setAttribute("aria-pressed", false);
    chosen = button;
    chosen.setAttribute("aria-pressed", true);
    const notes = [
      cell.reason,
      cell.uses?.length && `Uses ${cell.uses.join(" ")}`,
      cell.min_driver && `Needs driver ${cell.min_driver} or newer`,
      cell.fix && !cell.reason.includes(cell.fix) && `Fix: ${cell.fix}`,
    ];
    byId("reason").replaceChildren(
      element("p", {}, element("b", {}, `${library} on ${cell.gpu}: `), MEANINGS[cell.verdict]),
      ...notes.filter(Boolean).map((note) => element("p", { class: "muted" }, note)),
      ...(cell.kernels ?? []).map((name) => element("p", { class: "code muted" }, name)),
    );
  }

  function row(library, cells, label = pathLabel(library)) {
    const columns = gpus.map(({ gpu }) => {
      const cell = cells.find((each) => each.gpu === gpu);
      if (!cell) return element("td", { class: "muted", title: "No code for this vendor" }, "–");
      const click = (event) => explain(event.currentTarget, library, cell);
      const attributes = { type: "button", class: `verdict ${cell.verdict}`, title: cell.reason ?? null, click };
      return element("td", {}, element("button", attributes, cell.verdict));
    });
    return element("tr", {}, element("th", { scope: "row" }, label), ...columns);
  }

  const heads = gpus.map((each) => element("th", { scope: "col" }, each.gpu, element("small", {}, each.gpu_target)));
  const body = element("tbody");
  if (data.matrix.length > 1) body.append(row("All libraries", gpus, element("b", {}, "All libraries")));
  // Libraries that need attention come first, since the list can be long.
  const trouble = ([, cells]) => cells.filter((cell) => cell.verdict !== "native").length;
  for (const [library, cells] of [...data.matrix].sort((a, b) => trouble(b) - trouble(a))) body.append(row(library, cells));
  byId("matrix").append(element("thead", {}, element("tr", {}, element("th", { scope: "row" }), ...heads)), body);
}

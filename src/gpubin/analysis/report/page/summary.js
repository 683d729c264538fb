// The title, the headline figures and the problems.

const VENDORS = { nvidia: "NVIDIA CUDA", amd: "AMD ROCm" };
const PROBLEMS_SHOWN = 1000;

function kernelFigure({ kernels, kernel_names: names, unreadable_objects: unreadable }) {
  const gap = `those of ${counted(unreadable, "object")} cannot be read`;
  if (kernels === null) return ["unknown", gap];
  const [figure, note] = [formatNumber(kernels), counted(names, "distinct name")];
  return unreadable ? [`at least ${figure}`, `${note}; ${gap}`] : [figure, note];
}

function showSummary(data, tree) {
  const { summary, inputs, problems } = data;
  const title = inputs.length > 0 && inputs.length <= 3 ? inputs.join(", ") : counted(inputs.length, "input");
  const vendors = summary.vendors.map((vendor) => VENDORS[vendor]).join(" and ") || "GPU";
  const nothing = problems.length ? "No GPU code in what could be read" : "No GPU code";
  document.title = `${title} · gpubin report`;
  byId("title").textContent = title;
  byId("subtitle").textContent = summary.objects ? `${vendors} code in ${counted(data.library_count, "file")}` : nothing;
  byId("footer").textContent = `Written by gpubin ${data.version}`;

  byId("summary").hidden = !summary.objects;
  const kinds = Object.entries(summary.kinds).map(([kind, count]) => `${formatNumber(count)} ${kind}`);
  if (summary.searched_objects) kinds.push(`${formatNumber(summary.searched_objects)} of them found by search`);
  const share = `${formatShare(summary.gpu_bytes, summary.bytes)} of ${formatSize(summary.bytes)} on disk`;
  const figures = [
    ["GPU code", formatSize(summary.gpu_bytes), share],
    ["Download", formatSize(tree.download), data.download_is_exact ? "as packed" : "estimated, if packed in a wheel"],
    ["Kernels", ...kernelFigure(summary)],
    ["Code objects", formatNumber(summary.objects), kinds.join(", ")],
  ];
  for (const [label, figure, note] of figures) {
    const parts = [element("dt", {}, label), element("dd", { class: "figure" }, figure), element("dd", {}, note)];
    byId("figures").append(element("div", {}, ...parts));
  }
  for (const target of summary.targets) {
    byId("targets").append(tint(element("li", { class: "code" }, target), summary.targets, target));
  }
  showProblems(problems);
  showEmpty(data);
}

function showEmpty({ summary, looked_for: sought, file_count: files, verdicts }) {
  const kinds = Object.entries(sought).map(([vendor, own]) => `${vendor} code (${own.join(", ")})`).join(" and ");
  const where = "both as separate files and inside libraries and programs";
  byId("empty").hidden = summary.objects > 0;
  byId("dependencies").hidden = verdicts.gpus.length > 0;
  byId("looked-for").textContent =
    `gpubin read ${counted(files, "file")} (${formatSize(summary.bytes)}), and looked for ${kinds}, ${where}.`;
}

function showProblems(problems) {
  byId("problems").hidden = !problems.length;
  for (const [place, kind, message] of problems.slice(0, PROBLEMS_SHOWN)) {
    byId("problem-list").append(element("li", {}, element("p", { class: "code muted" }, place), `${kind}: ${message}`));
  }
  if (problems.length > PROBLEMS_SHOWN) {
    const more = `and ${formatNumber(problems.length - PROBLEMS_SHOWN)} more; gpubin summary --format json lists them all`;
    byId("problem-list").append(element("li", { class: "muted" }, more));
  }
}

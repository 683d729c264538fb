function followTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)"), root = document.documentElement, button = byId("theme");
  function apply(dark) {
    root.dataset.theme = dark ? "dark" : "light";
    button.textContent = dark ? "Light theme" : "Dark theme";
  }
  system.addEventListener("change", () => apply(system.matches));
  button.addEventListener("click", () => apply(root.dataset.theme !== "dark"));
  button.hidden = false;
  apply(system.matches);
}

async function readData() {
  const block = byId("data");
  if (block.dataset.encoding === "json") return JSON.parse(block.textContent);
  const text = atob(block.textContent), bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function show(data) {
  const tree = unpackTree(data.tree);
  document.querySelector("main").hidden = false;
  showSummary(data, tree);
  showMatrix(data);
  showTreemap(tree, data.summary.targets, showKernels(data.kernels));
  document.body.dataset.state = "ready";
}

followTheme();
readData().then(show).catch((error) => {
  byId("subtitle").textContent = `This report cannot be shown: ${error.message}`;
  document.body.dataset.state = "failed";
});

// The columns of the table of kernels, and their cells. Each has a heading, a shorter one for phones, and a hint.

const TEXT_COLUMNS = { name: ["Kernel"], target: ["Target"], library: ["Library"] };
const NUMBER_COLUMNS = {
  resources: {
    registers: ["Registers", "Regs"],
    stack_bytes: ["Stack", "Stack", "In bytes. + marks a stack that grows at run time"],
    spills: ["Spills", "Spills", "NVIDIA: 32-bit words stored. AMD: spilled registers"],
    shared_bytes: ["Shared", "Shared", "In bytes"],
    occupancy: ["Occupancy", "Occ.", "In theory, with no dynamic shared memory. * marks an assumed block size"],
    code_bytes: ["Code", "Code", "In bytes, uncompressed"],
  },
  mix: {
    tensor: ["Tensor", "Tensor", "Tensor-core and matrix instructions"],
    tma: ["TMA", "TMA", "Instructions for the tensor memory accelerator"],
    fp64: ["FP64", "FP64", "Double-precision instructions"],
    atomic: ["Atomic", "Atomic", "Atomic instructions"],
    local: ["Local", "Local", "Loads and stores of local memory"],
    instructions: ["Instructions", "Instrs", "In the code, not in a run"],
  },
};
const ALL_COLUMNS = { ...TEXT_COLUMNS, ...NUMBER_COLUMNS.resources, ...NUMBER_COLUMNS.mix };

const curveOf = (kernels, row) => kernels.curves[kernels.columns.curve[row]] ?? null;

function headingCell(key, order, click) {
  const [label, brief = label, title = null] = ALL_COLUMNS[key];
  const labels = [element("span", { class: "wide" }, label), element("span", { class: "narrow" }, brief)];
  const sorter = button({ id: `sort-${key}`, title, "aria-label": label, click }, ...labels);
  return element("span", { role: "columnheader", "aria-sort": order }, sorter);
}

function numberCell(kernels, key, row) {
  const value = kernels.columns[key][row], grows = key === "stack_bytes" && kernels.columns.dynamic_stack[row];
  let text = value === null ? "–" : formatNumber(value);
  if (key === "occupancy" && value !== null) text += curveOf(kernels, row).assumed ? "%*" : "%";
  const notable = grows || (value > 0 && (key === "stack_bytes" || key === "spills"));
  const attributes = { role: "gridcell", class: notable ? "notable" : value ? null : "muted" };
  return element("span", attributes, text, grows ? "+" : "");
}

// How many characters of a name fit in its cell. The font has a fixed width, and a phone gives it a whole row twice.
function nameRoom() {
  const grid = byId("grid"), { fontSize } = getComputedStyle(grid), lines = styleNumber(grid, "--name-lines");
  RULER.font = `${fontSize} ${getComputedStyle(grid).getPropertyValue("--mono")}`;
  const width = lines > 1 ? byId("head").clientWidth - 16 : byId("sort-name").offsetWidth;
  return lines * Math.floor((width - 1) / RULER.measureText("0").width);
}

// Returns a function that makes the cells of the rows in view.
function cellMaker(kernels) {
  const { columns } = kernels, endings = distinctEndings(kernels.libraries);
  const fit = nameFitter([...endings.values()], byId("grid"));
  const textCell = (title, text = title) => element("span", { role: "gridcell", title }, text);
  const nameOf = (row) => kernels.names[columns.name[row]];
  return (rows, numbers) => {
    const short = abbreviated(rows.map(nameOf), nameRoom()), libraryWidth = byId("sort-library").offsetWidth;
    return rows.map((row) => {
      const library = kernels.libraries[columns.library[row]];
      return [
        textCell(nameOf(row), short.get(nameOf(row))),
        textCell(kernels.targets[columns.target[row]]),
        textCell(library, fit(endings.get(library), libraryWidth)),
        ...numbers.map((key) => numberCell(kernels, key, row)),
      ];
    });
  };
}

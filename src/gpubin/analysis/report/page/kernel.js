// The details of one kernel.

const RESOURCES = {
  registers: "registers", scalar_registers: "scalar registers", accumulator_registers: "accumulator registers",
  stack_bytes: "bytes of stack", shared_bytes: "bytes of shared memory", param_bytes: "bytes of parameters",
  code_bytes: "bytes of code", max_threads: "threads at most",
};
const SPILLED_BYTES = { spill_store_bytes: "bytes stored", spill_load_bytes: "bytes loaded" };
const SPILLED_REGISTERS = { spills: "registers", scalar_spills: "of them scalar" };
const MIX = {
  instructions: "instructions", tensor: "tensor", tma: "TMA", fp64: "FP64", atomic: "atomic", local: "local",
  unknown: "not recognised",
};

function describeOccupancy({ percent, block, assumed, limited_by: limits }) {
  const size = `${counted(block, "thread")} a block${assumed ? " (assumed: it has no launch bounds)" : ""}`;
  return `${percent}% with ${size}${percent < 100 ? `, limited by ${limits.join(" and ")}` : ""}`;
}

function explainKernel(kernels, row) {
  const value = (key) => kernels.columns[key][row];
  const listed = (units, shown = (key) => value(key) !== null) =>
    Object.keys(units).filter(shown).map((key) => `${formatNumber(value(key))} ${units[key]}`).join(" · ");
  const name = kernels.names[value("name")], symbol = kernels.symbols[value("name")], curve = curveOf(kernels, row);
  const lines = [
    ["in", `${kernels.libraries[value("library")]}, ${kernels.targets[value("target")]}`],
    ["uses", listed(RESOURCES) + (value("dynamic_stack") ? " · stack grows at run time" : "")],
    ["spills", value("spills") === 0 ? "none" : listed(SPILLED_BYTES) || listed(SPILLED_REGISTERS)],
    ["mix", listed(MIX, value)],
    ["occupancy", curve && describeOccupancy(curve)],
    ["to raise it", curve?.hint],
  ];
  const facts = labelledLines(lines.filter(([, text]) => text));
  return [
    element("p", { class: "code name" }, name),
    element("div", { class: "facts" }, facts, curve && occupancyChart(curve)),
    symbol !== name && element("p", { class: "code muted" }, symbol),
  ];
}

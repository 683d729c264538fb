// Finding and ordering the rows of the table of kernels. A row is an index into each column.

// Each word is looked for once in each distinct text, not once in each row.
function searcher(kernels) {
  const { columns } = kernels, lowered = (table) => table.map((text) => text.toLowerCase());
  const names = () => kernels.names.map((name, index) => `${name} ${kernels.symbols[index]}`);
  let texts = null;
  return (query) => {
    const tests = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
      texts ??= [names(), kernels.targets, kernels.libraries].map(lowered);
      const [name, target, library] = texts.map((table) => table.map((text) => text.includes(word)));
      return (row) => name[columns.name[row]] || target[columns.target[row]] || library[columns.library[row]];
    });
    return (row) => tests.every((test) => test(row));
  };
}

// A tile may leave the target or the template open.
function tileTest(kernels, { library, target, template }) {
  const { columns } = kernels;
  return (row) =>
    kernels.tile_of_library[columns.library[row]] === library &&
    (target === undefined || kernels.targets[columns.target[row]] === target) &&
    (template === undefined || kernels.templates[kernels.template_of_name[columns.name[row]]] === template);
}

// Unknown values come last in either direction.
function sortedRows(values, direction) {
  const keys = new Float64Array(values.length), rows = new Array(values.length);
  for (let row = 0; row < values.length; row++) {
    keys[row] = values[row] === null ? Number.MAX_VALUE : values[row] * direction;
    rows[row] = row;
  }
  return rows.sort((a, b) => keys[a] - keys[b]);
}

// PTX has no code size, so a sum that includes any is a lower bound.
function describeCode(rows, sizes) {
  let total = 0, unknown = 0;
  for (const row of rows) {
    if (sizes[row] === null) unknown++;
    else total += sizes[row];
  }
  if (unknown === rows.length) return "";
  return `${unknown ? "at least " : ""}${formatSize(total)} of code, uncompressed`;
}

// Why a tile's size is not the sum of its rows.
function describeFamily(family, rows, sizes) {
  const code = describeCode(rows, sizes), rest = family.decoded - rows.reduce((total, row) => total + sizes[row], 0);
  const functions = rest > family.decoded * 0.01 ? `; device functions of the same name take ${formatSize(rest)}` : "";
  return [
    ["Tile", describeSize(family)],
    ["Rows", `${counted(rows.length, "kernel")}, ${code ? code + functions : "with no code size until compiled"}`],
  ];
}

// Shortening names so that what tells them apart stays.

function sharedStart(a, b) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

// For each name, how much of its start some other name shares.
function sharedStarts(names) {
  const sorted = [...new Set(names)].sort();
  const withNeighbours = (name, index) => [-1, 1].map((side) => sharedStart(name, sorted[index + side] ?? ""));
  return new Map(sorted.map((name, index) => [name, Math.max(...withNeighbours(name, index))]));
}

// For each path, its shortest ending that no other path has: the base name, unless two folders hold one of that name.
function distinctEndings(paths, separator = /[/!](?=.)/g) {
  const endingsOf = (path) => [
    ...[...path.matchAll(separator)].map((match) => path.slice(match.index + match[0].length)).reverse(),
    path,
  ];
  const distinct = [...new Set(paths)], counts = new Map();
  for (const ending of distinct.flatMap(endingsOf)) counts.set(ending, (counts.get(ending) ?? 0) + 1);
  return new Map(distinct.map((path) => [path, endingsOf(path).find((ending) => counts.get(ending) === 1) ?? path]));
}

const RULER = document.createElement("canvas").getContext("2d");
const WORD_STARTS = /(?<=[_./!:-])[^_./!:-]|(?<=\D)\d/g;

// Returns a function that fits one of the names into a width. It drops as few as it can of the words that the name
// shares with another, and leaves the cutting of the end to the style sheet. If nothing telling fits, it gives nothing.
function nameFitter(names, owner, weight = 400) {
  const shared = sharedStarts(names), { fontSize, fontFamily } = getComputedStyle(owner);
  return (name, width) => {
    RULER.font = `${weight} ${fontSize} ${fontFamily}`;
    const fits = (text) => RULER.measureText(text).width <= width;
    const differs = Math.min(shared.get(name), name.length - 1);
    if (differs < 2 || fits(name)) return name;
    const end = differs + /^.\w{0,3}/s.exec(name.slice(differs))[0].length;
    const starts = [0, ...[...name.matchAll(WORD_STARTS)].map((match) => match.index).filter((at) => at <= differs)];
    if (starts.at(-1) < differs - 2) starts.push(differs - 2);
    const from = (start, stop) => (start ? "…" : "") + name.slice(start, stop);
    const start = starts.find((each) => fits(from(each)) || fits(`${from(each, end)}…`));
    return start === undefined ? ([from(starts.at(-1), end)].find(fits) ?? "") : from(start);
  };
}

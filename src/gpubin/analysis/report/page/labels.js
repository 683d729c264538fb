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

const SCOPES = /^(?:(?:\w+|\(anonymous namespace\))::)*/, SHORTEST_HEAD = 10;

// Kernels' names in `room` characters, each with the words at which the others part from it. The terminal does the
// same in cli/output/table.py, but only the browser knows the room, and which rows are in view together.
function abbreviated(names, room) {
  const bare = new Map(names.map((name) => [name, name.replace(SCOPES, "")]));
  return new Map([...bare].map(([name, own]) => {
    if (name.length <= room) return [name, name];
    const start = name.length - own.length;
    // A namespace is worth its room only where nothing else tells two names apart.
    const fork = ([other, rest]) => (rest === own ? sharedStart(name, other) : start + sharedStart(own, rest));
    const forks = new Set([...bare].filter(([other]) => other !== name).map(fork));
    return [name, aroundForks(name, start, [...forks].sort((a, b) => a - b), room)];
  }));
}

function wordAt(name, at, reach) {
  const before = /\w*$/.exec(name.slice(Math.max(at - (reach >> 1), 0), at));
  const after = /^\w*/.exec(name.slice(at, at + reach));
  return [at - before[0].length, at + Math.max(after[0].length, 1)];
}

function joinSpans(name, spans) {
  let text = "", done = 0;
  for (const [start, end] of [...spans, [name.length, name.length]].sort((a, b) => a[0] - b[0])) {
    if (start - done > 1) [text, done] = [`${text}…`, start];
    [text, done] = [text + name.slice(done, Math.max(done, end)), Math.max(done, end)];
  }
  return text;
}

// The start of the unqualified name and the word at each fork, as fully as they fit.
function aroundForks(name, start, forks, room) {
  const fits = (spans) => joinSpans(name, spans).length <= room;
  const words = (reach, from = 0) => forks.slice(from).map((fork) => wordAt(name, fork, reach));
  // The last forks part a name from those most like it, so the first ones go when room runs out.
  const choices = [words(48), words(24), words(12), words(6), words(3), ...forks.map((_, from) => words(1, from)), []];
  const spans = choices.map((own) => [[start, start + SHORTEST_HEAD], ...own]).find(fits) ?? [[start, start + room - 2]];
  // What room is left goes to the kernel's own name, then to what follows the last fork, and then to its arguments.
  const [head, ownEnd] = [spans[0], wordAt(name, start, room)[1] + 1];
  for (const [span, end] of [[head, ownEnd], [spans.at(-1), name.length], [head, name.length]]) {
    while (span[1] < end && fits([...spans, [span[0], span[1] + 1]])) span[1]++;
  }
  return joinSpans(name, spans);
}

// The explanation of a verdict, and the causes. Their words come from `gpubin check`.

const MEANINGS = {
  native: "loads compiled code",
  jit: "loads after the driver compiles it",
  partial: "only some of the code loads",
  none: "does not load",
  unknown: "it is not known whether it loads",
};
const OTHERS_NAMED = 8, CAUSES_SHOWN = 3;

function culprit(verdict, name, remark) {
  const badge = element("span", { class: `badge ${verdict}` }, verdict);
  const more = remark ? element("span", { class: "muted" }, ` ${remark}`) : null;
  return element("p", { class: "culprit" }, badge, " ", element("b", {}, ...unbroken(name)), more);
}

function libraryLinks(gpu, cells, label) {
  const links = cells.slice(0, OTHERS_NAMED).flatMap((cell, index) => [
    index ? ", " : "",
    button({ class: "link", click: () => selectVerdict({ gpu, library: cell.library }) }, label(cell)),
  ]);
  return [...links, cells.length > OTHERS_NAMED ? ` and ${formatNumber(cells.length - OTHERS_NAMED)} more` : ""];
}

// The library with the most at stake is told in full, and those with the same trouble are named.
function story(gpu, [first, ...others]) {
  return [
    culprit(first.verdict, first.library, first.package && `(from ${first.package})`),
    labelledLines(first.lines),
    others.length > 0 && muted("Likewise: ", ...libraryLinks(gpu, others, (cell) => cell.library)),
  ];
}

const cause = ({ title, status, lines }) => [culprit(status, title), labelledLines(lines)];

// Nothing in the input says which of its builds a package opens, so the verdict is that of the best.
function assumption({ gpu, cells }, { library, rivals }) {
  const others = rivals.map((place) => cells[place]);
  const endings = distinctEndings([library, ...others.map((cell) => cell.library)]);
  const byVerdict = WORST_FIRST.map((verdict) => [verdict, others.filter((cell) => cell.verdict === verdict)]);
  const cases = byVerdict.filter(([, own]) => own.length).flatMap(([verdict, own], index) => [
    `${index ? ";" : " If it opens another, the verdict is"} ${verdict} for `,
    ...libraryLinks(gpu, own, (cell) => endings.get(cell.library)),
  ]);
  const start = ["This assumes that the package opens ", element("b", {}, ...unbroken(library))];
  const why = `, since none of its ${rivals.length + 1} builds loads better.`;
  return element("p", { class: "assumption" }, ...start, why, ...cases, ".");
}

const hasWorseRival = ({ cells }, { verdict, rivals }) => rivals.some((place) => cells[place].verdict !== verdict);

// Those behind the verdict of a GPU, a package or a library. What fails with the best build fails with any.
function assumedBuilds({ cells }, { verdict, package: title, library }) {
  const isOwn = (cell) => (library ? cell.library === library : !title || cell.package === title);
  return ["native", "jit", "works"].includes(verdict) ? cells.filter((cell) => cell.rivals.length && isOwn(cell)) : [];
}

const assumptions = (column, subject) => assumedBuilds(column, subject).map((cell) => assumption(column, cell));

function storiesAbout(column, isWanted) {
  const own = column.stories.map((places) => places.map((place) => column.cells[place]).filter(isWanted));
  return own.filter((cells) => cells.length).flatMap((cells) => story(column.gpu, cells));
}

function explainGpu(column, isInstalled) {
  // An environment has builds of tools that few people use, which are worth a word only if the choice matters.
  const builds = assumedBuilds(column, column).filter((cell) => !isInstalled || hasWorseRival(column, cell));
  const packages = isInstalled ? column.packages.map(({ verdict, name, remark }) => culprit(verdict, name, remark)) : [];
  // The table has the packages' verdicts too, so on a phone the cause and its command come first.
  return [
    element("h3", {}, column.headline),
    ...column.causes.flatMap(cause),
    packages.length > 0 && element("div", { class: "packages" }, ...packages),
    ...storiesAbout(column, () => true),
    ...builds.map((cell) => assumption(column, cell)),
    ...column.remarks.map((remark) => muted(remark)),
  ];
}

function explainPackage(column, subject) {
  const { name, package: title, verdict, remark, causes } = subject;
  return [
    element("h3", {}, `${name} on ${column.gpu}: ${verdict}${remark && `, ${remark}`}`),
    ...causes.flatMap((place) => cause(column.causes[place])),
    ...storiesAbout(column, (cell) => cell.package === title),
    ...assumptions(column, subject),
    muted(button({ class: "link", click: () => selectVerdict({ gpu: column.gpu }) }, column.headline)),
  ];
}

function explainLibrary(column, cells) {
  const [{ library, verdict }] = cells, title = element("h3", {}, `${library} on ${column.gpu}: ${MEANINGS[verdict]}`);
  return [title, ...cells.map((cell) => labelledLines(cell.lines)), ...assumptions(column, cells[0])];
}

function showCauses(causes) {
  const blocks = causes.map((one) => element("div", {}, ...cause(one))), rest = blocks.splice(CAUSES_SHOWN);
  const more = element("summary", { class: "link" }, `And ${counted(rest.length, "more cause")}`);
  byId("causes").hidden = !causes.length;
  byId("causes").append(...blocks, rest.length ? element("details", {}, more, ...rest) : "");
}

// The explanation under a table or the treemap. It sticks to the bottom of the screen while its card is in view.

function fillPanel(panel, title, close, ...content) {
  const closer = button({ class: "control close", click: close }, "Close");
  panel.replaceChildren(closer, title, ...content.filter(Boolean));
  panel.scrollTop = 0;
}

// Scrolls no further than it takes to show both what was selected and its explanation.
function reveal(selected, panel) {
  selected.scrollIntoView({ block: "nearest", inline: "nearest" });
  const { top, bottom } = selected.getBoundingClientRect();
  const covered = bottom + panel.offsetHeight + 8 - document.documentElement.clientHeight;
  if (covered > 0) scrollBy(0, Math.min(covered, top));
}

function copyButton(source) {
  async function click({ currentTarget: pressed }) {
    try {
      await navigator.clipboard.writeText(source.textContent);
      pressed.textContent = "Copied";
    } catch {
      // Only a secure page has `clipboard`, and a CI server may not be one.
      getSelection().selectAllChildren(source);
      pressed.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (pressed.textContent = "Copy"), 2000);
  }
  return button({ class: "control copy", "aria-label": `Copy: ${source.textContent}`, click }, "Copy");
}

// A flag or a target moves to the next line whole. One that is longer than a line breaks between its parts.
function unbroken(text) {
  const parts = (word) => word.split(/(?<=[,/])/).flatMap((part) => [part, element("wbr")]);
  return text.split(/( +)/).map((word) => (/[-_=]/.test(word) ? element("span", { class: "word" }, ...parts(word)) : word));
}

// Each line is a label, a text and a role. Only code can be copied.
function labelledLines(lines) {
  const made = lines.flatMap(([label, text, role = "fact"]) => {
    const value = element(role === "code" ? "code" : "span", {}, ...unbroken(text));
    const copy = role === "code" ? copyButton(value) : null;
    return [element("dt", { class: role }, label), element("dd", { class: role }, value, copy)];
  });
  return element("dl", { class: "lines" }, ...made);
}

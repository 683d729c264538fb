"""Using a page as a person does, in any browser. `chromium.py` and `firefox.py` each supply one."""

import json
from abc import ABC, abstractmethod

DESKTOP, PHONE, SMALL_PHONE = (1280, 800), (360, 700), (320, 568)
_READY = "new Promise(done => (function poll() { document.body.dataset.state ? done() : setTimeout(poll, 5) })())"


class Browser(ABC):
    @abstractmethod
    def close(self): ...

    @abstractmethod
    def evaluate(self, expression):
        """The value of a JavaScript expression, or of the promise that it gives."""

    @abstractmethod
    def load(self, url, size):
        """Load a fresh page in a viewport of this size, and forget what earlier pages requested and logged."""

    @abstractmethod
    def load_again(self): ...

    @abstractmethod
    def click_at(self, x, y, times=1): ...

    @abstractmethod
    def send_keys(self, *keys):
        """Press and release each, given as a character or by its name in `KeyboardEvent.key`."""

    @abstractmethod
    def screenshot(self) -> bytes: ...

    @abstractmethod
    def complaints(self) -> list:
        """Everything that the page logged or threw, and its requests for anything but itself."""

    def settle(self):
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    def open(self, path, size=DESKTOP, fragment=""):
        self.load(path.as_uri() + fragment, size)
        self._wait_until_shown()

    def reload(self):
        self.load_again()
        self._wait_until_shown()

    def _wait_until_shown(self):
        self.evaluate(_READY)
        assert self.evaluate("document.body.dataset.state") == "ready", self.texts("#subtitle")
        self.settle()

    def back(self):
        self._travel("history.back()")

    def paste(self, fragment):
        """Into the address of the page that is open."""
        self._travel(f"location.hash = {json.dumps(fragment)}")

    def _travel(self, action):
        self.evaluate(f"new Promise(done => (addEventListener('popstate', () => done()), {action}))")
        self.settle()

    def each(self, selector, expression):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def in_sight(self, selector):
        """For each element, whether its middle and both ends are on the screen with nothing over them."""
        points = "[[b.left + 3, b.top + 3], [b.x + b.width / 2, b.y + b.height / 2], [b.right - 3, b.bottom - 3]]"
        uncovered = f"{points}.every(point => e.contains(document.elementFromPoint(...point)))"
        return self.each(selector, f"(b => {uncovered})(e.getBoundingClientRect())")

    def click(self, selector, block="center", times=1):
        """Click with the mouse, so that an element that is covered or has no size fails."""
        first = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{first}.scrollIntoView({{block: '{block}', inline: 'nearest'}})")
        self.settle()
        box = self.evaluate(f"{first}.getBoundingClientRect().toJSON()")
        self.click_at(round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2), times)
        self.settle()

    def press(self, *keys):
        self.send_keys(*keys)
        self.settle()

    def type(self, selector, text):
        """All at once, as if pasted."""
        self.each(selector, f"(e.focus(), e.select(), document.execCommand('insertText', false, {json.dumps(text)}))")

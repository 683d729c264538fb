"""Drives headless Firefox through WebDriver BiDi, on the loopback interface.

Specification: https://www.w3.org/TR/webdriver-bidi/
"""

import base64
import json
import os
import re
import subprocess
import time
from contextlib import ExitStack

from websockets.sync.client import connect

from tests.support import tools
from tests.support.browser import Browser

PREFERENCES = {
    # With no names resolved, whatever background service these leave on reaches nothing.
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "extensions.update.enabled": False,
    "dom.push.connection.enabled": False,
    # One process for all pages starts sooner than one for each.
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "general.smoothScroll": False,
}
KEYS = {"Tab": "\ue004", "Enter": "\ue006", "Escape": "\ue00c", "End": "\ue010", "Home": "\ue011"}
KEYS |= {"ArrowLeft": "\ue012", "ArrowUp": "\ue013", "ArrowRight": "\ue014", "ArrowDown": "\ue015"}
_PATIENCE = 90


class Firefox(Browser):
    def __init__(self, profile):
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items())
        (profile / "user.js").write_text("".join(lines))
        command = [tools.need("firefox-esr"), "--headless", "--no-remote", "--profile", profile]
        command += ["--remote-debugging-port=0", "about:blank"]
        log, environment = profile / "output.txt", os.environ | {"HOME": str(profile)}
        self.events = []
        with ExitStack() as stack:
            output = stack.enter_context(log.open("w"))
            self.process = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output, env=environment))
            stack.callback(self.process.terminate)
            self.socket = stack.enter_context(connect(f"{self._address(log)}/session", proxy=None, max_size=None))
            self.call("session.new", capabilities={})
            self.call("session.subscribe", events=["log.entryAdded", "network.beforeRequestSent"])
            self.context = self.call("browsingContext.create", type="tab")["context"]
            self.opened = stack.pop_all()

    def _address(self, log):
        deadline = time.monotonic() + _PATIENCE
        while not (match := re.search(r"listening on (ws://127\.0\.0\.1:\d+)\n", log.read_text())):
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        return match[1]

    def close(self):
        self.opened.close()

    def call(self, method, **params):
        self.socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (message := json.loads(self.socket.recv(_PATIENCE)))["type"] == "event":
            self.events.append(message["params"])
        assert message["type"] == "success", message
        return message["result"]

    def evaluate(self, expression):
        # JSON is simpler to unpack than BiDi's own form for values.
        as_json = f"Promise.resolve({expression}).then(value => JSON.stringify(value ?? null))"
        answer = self.call("script.evaluate", expression=as_json, target={"context": self.context}, awaitPromise=True)
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    def load(self, url, size):
        self.call("browsingContext.setViewport", context=self.context, viewport={"width": size[0], "height": size[1]})
        # Going to the address that is open already, or to a fragment of it, would load nothing.
        is_open = self.evaluate("location.href").partition("#")[0] == url.partition("#")[0]
        for address in ["about:blank"] * is_open + [url]:
            self.events.clear()
            self.call("browsingContext.navigate", context=self.context, url=address, wait="complete")

    def load_again(self):
        self.call("browsingContext.reload", context=self.context, wait="complete")

    def _perform(self, device, actions):
        self.call(
            "input.performActions", context=self.context, actions=[{"type": device, "id": device, "actions": actions}]
        )

    def click_at(self, x, y, times=1):
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._perform("pointer", [{"type": "pointerMove", "x": x, "y": y}, *presses * times])

    def send_keys(self, *keys):
        self._perform("key", [{"type": kind, "value": KEYS.get(k, k)} for k in keys for kind in ("keyDown", "keyUp")])

    def screenshot(self):
        return base64.b64decode(self.call("browsingContext.captureScreenshot", context=self.context)["data"])

    def complaints(self):
        # Only the request for the page itself belongs to a navigation.
        return [event for event in self.events if not event.get("navigation")]

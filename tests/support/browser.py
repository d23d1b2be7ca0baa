"""Headless Chromium, driven through its DevTools protocol over a pair of pipes, so that no port is opened."""

import base64
import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager
from itertools import count

CHROMIUM = os.environ.get("AMDLLM_CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND", "--hide-scrollbars",
    "--disable-dev-shm-usage", "--remote-debugging-pipe",
)  # fmt: skip
TIMEOUT_S = 120
COMPLAINTS = ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded", "Page.javascriptDialogOpening")
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
DRAWN = "new Promise(function check(done) { document.body?.ariaBusy ? setTimeout(check, 10, done) : done() })"


@contextmanager
def start_browser(profile):
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    on_3_and_4 = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    argv = [*on_3_and_4, CHROMIUM, *FLAGS, *as_root, f"--user-data-dir={profile}"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


class Browser:
    def __init__(self, process):
        self._process, self._ids, self._unread, self._session, self._events = process, count(1), b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def open(self, page, width=1280, height=900, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._events, self._url = [], page.as_uri()
        self.call("Page.navigate", url=self._url)
        while not self._heard("Page.loadEventFired"):
            self._events.append(self._receive())

    def ask(self, expression):
        """Evaluate JavaScript once the page has finished drawing."""
        expression = f"{TWO_FRAMES}.then(() => {DRAWN}).then(() => ({expression}))"
        reply = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        return self.ask(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.textContent)")

    def mouse(self, selector, action="mouseMoved", across=0.5):
        """Send a mouse event at the share `across` of an element's width."""
        node = f"document.querySelector({json.dumps(selector)})"
        self.ask(f"{node}.scrollIntoView({{block: 'center'}})")
        box = self.ask(f"{node}.getBoundingClientRect().toJSON()")
        place = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        button = {} if action == "mouseMoved" else {"button": "left", "clickCount": 1}
        self.call("Input.dispatchMouseEvent", type=action, **place, **button)

    def click(self, selector):
        self.mouse(selector, "mousePressed")
        self.mouse(selector, "mouseReleased")

    def swipe(self, selector, start, end):
        """Drag a finger between two shares of an element's width."""
        node = f"document.querySelector({json.dumps(selector)})"
        self.ask(f"{node}.scrollIntoView({{block: 'center'}})")
        box = self.ask(f"{node}.getBoundingClientRect().toJSON()")
        for action, across in (("touchStart", start), ("touchMove", (start + end) / 2), ("touchMove", end)):
            place = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
            self.call("Input.dispatchTouchEvent", type=action, touchPoints=[place])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def type(self, selector, value):
        node = f"document.querySelector({json.dumps(selector)})"
        self.ask(f"({node}.value = {json.dumps(value)}, {node}.dispatchEvent(new Event('input', {{bubbles: true}})))")

    def picture(self):
        self.ask("null")
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def trouble(self):
        """Anything in the console, a dialog, or a request for anything but the page itself."""
        self.ask("null")
        requests = [sent["request"]["url"] for sent in self._heard("Network.requestWillBeSent")]
        return [*self._heard(*COMPLAINTS), *(url for url in requests if url != self._url)]

    def call(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != message["id"]:
            self._events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def _heard(self, *methods):
        return [event["params"] for event in self._events if event.get("method") in methods]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], TIMEOUT_S)[0], "Chromium does not respond"
            chunk = self._process.stdout.read(2**20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

"""Starts the outside programs that Playwright does not drive: Firefox and nginx."""

import contextlib
import json
import os
import shutil
import socket
import subprocess

from tests.support.running import wait_until

# Firefox looks up no name, so it reaches only the loopback address that it is given.
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "extensions.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
}
# The `location` is all that a user would write, so nginx's defaults apply, buffering among them.
_NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {
        listen 127.0.0.1:%(port)d;
        location /llm/ { proxy_pass %(url)s/; }
    }
}
"""


def find_program(*names):
    """Return the path of the first name that is on PATH or in /usr/sbin, where nginx is."""
    folders = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    paths = [path for name in names if (path := shutil.which(name, path=folders))]
    assert paths, f"install {' or '.join(names)}"
    return paths[0]


@contextlib.contextmanager
def _running(command, is_ready, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_ready(), 120)
            assert process.poll() is None, f"{command[0]} ended early"
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def nginx(url, folder):
    """Serve `url` under the prefix /llm/, and yield the address with that prefix."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(_NGINX_CONFIG % {"port": port, "url": url})
    command = [find_program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with _running(command, (folder / "nginx.pid").exists):  # written once it listens
        yield f"http://127.0.0.1:{port}/llm/"


@contextlib.contextmanager
def firefox(profile):
    """Start a headless Firefox with the empty folder `profile`, and yield its tab."""
    from websockets.sync.client import connect  # only the browser extra has it

    lines = (f'user_pref("{name}", {json.dumps(on)});' for name, on in _FIREFOX_PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    command = [find_program("firefox-esr", "firefox"), "--headless", "--no-remote"]
    command += ["--profile", profile, "--remote-debugging-port", "0"]
    announcement = profile / "WebDriverBiDiServer.json"

    def is_listening():
        return announcement.exists() and announcement.read_text().endswith("}")

    with _running(command, is_listening, env=os.environ | {"HOME": str(profile)}):
        port = json.loads(announcement.read_text())["ws_port"]
        with connect(f"ws://127.0.0.1:{port}/session", proxy=None) as connection:
            yield FirefoxTab(connection)


class FirefoxTab:
    """Drives a tab by WebDriver BiDi. `console` gains each message and each uncaught error."""

    def __init__(self, connection):
        self._connection, self._last_id, self.console = connection, 0, []
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._context = self._call("browsingContext.create", type="tab")["context"]

    def open(self, url):
        self._call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def type(self, selector, text):
        """Replace a field's text by pressing its keys, where a newline presses Enter."""
        self.evaluate(
            f"{{ const it = document.querySelector({selector!r}); it.focus(); it.select() }}"
        )
        keys = text.replace("\n", "\ue007")
        presses = [{"type": move, "value": key} for key in keys for move in ("keyDown", "keyUp")]
        keyboard = {"type": "key", "id": "keyboard", "actions": presses}
        self._call("input.performActions", context=self._context, actions=[keyboard])

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r})?.textContent ?? ''")

    def count_visible(self, selector):
        elements = f"[...document.querySelectorAll({selector!r})]"
        return self.evaluate(f"{elements}.filter((it) => it.getBoundingClientRect().height).length")

    def evaluate(self, script):
        target = {"context": self._context}
        outcome = self._call("script.evaluate", expression=script, target=target, awaitPromise=True)
        assert outcome["type"] == "success", outcome
        return outcome["result"].get("value")

    def _call(self, method, **params):
        self._last_id += 1
        self._connection.send(json.dumps({"id": self._last_id, "method": method, "params": params}))
        while (message := json.loads(self._connection.recv(timeout=120)))["type"] == "event":
            self.console.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

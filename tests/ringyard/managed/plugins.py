"""A plug-in that keeps the last host by name, and notes each of its processes in its folder."""

from contextlib import suppress

import psutil

from tests.support.processes import has_ended

_SCRIPT = """#!/usr/bin/env python3
import http.server, json, os, pathlib, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"hosts": [(min if "first" in sys.argv else max)(call["hosts"])]}).encode())

pathlib.Path("words").write_text(json.dumps(sys.argv[1:]))
pathlib.Path(f"{os.getpid()}.pid").touch()
http.server.HTTPServer(("127.0.0.1", int(os.environ["RINGYARD_PLUGIN_PORT"])), Handler).serve_forever()
"""


def install(folder):
    (folder / "chooser").write_text(_SCRIPT)
    (folder / "chooser").chmod(0o755)
    return "chooser"


def copies(folder):
    """Those that still run."""
    found = []
    for note in folder.glob("*.pid"):
        with suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(int(note.stem)))
    return [process for process in found if not has_ended(process)]

"""The guest: the disk of scripts/build-guest.sh under QEMU, with no network. Commands reach it through its guest agent.

`python -m tests.guest.machine` keeps one running, which the tests then use in place of booting their own.
"""

import base64
import contextlib
import json
import os
import socket
import subprocess
import time
import uuid
from pathlib import Path

CACHE = Path(os.environ.get("RINGYARD_GUEST", Path.home() / ".cache/ringyard-guest"))
_SOCKET, _CONSOLE = CACHE / "agent.sock", CACHE / "console.log"
_SECONDS = 900
# With random addresses, QEMU translates a program anew each time that it starts.
_FASTER = "norandmaps mitigations=off cryptomgr.notests"


class Guest:
    def attempt(self, script, text=""):
        """Run a shell script as root, with `text` as its input."""
        data = base64.b64encode(text.encode()).decode()
        options = {"path": "/bin/sh", "arg": ["-ec", script], "input-data": data, "capture-output": True}
        started = self._call("guest-exec", options)
        while not (status := self._call("guest-exec-status", started))["exited"]:
            time.sleep(0.5)
        output = (base64.b64decode(status.get(name, "")).decode(errors="replace") for name in ("out-data", "err-data"))
        return subprocess.CompletedProcess(script, status.get("exitcode", -1), *output)

    def run(self, script, text=""):
        done = self.attempt(script, text)
        assert done.returncode == 0, f"{script}\nexited with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def eventually(self, probe, tries=90):
        """The first true value of `probe`. The pauses are on the guest's clock."""
        for _ in range(tries):
            if value := probe():
                return value
            self.run("sleep 1")
        raise AssertionError(f"still {value!r} after {tries} tries")

    def until(self, script):
        self.eventually(lambda: self.attempt(script).returncode == 0)

    def _call(self, command, arguments):
        call = {"execute": command, "arguments": arguments, "id": uuid.uuid4().hex}
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(_SECONDS)
            link.connect(str(_SOCKET))
            link.sendall(json.dumps(call).encode() + b"\n")
            with link.makefile() as lines:
                reply = next((json.loads(line) for line in lines if call["id"] in line), {})
        assert "return" in reply, f"{command} gave {reply}; see {_CONSOLE}"
        return reply["return"]


def _is_listening():
    with socket.socket(socket.AF_UNIX) as link:
        return link.connect_ex(str(_SOCKET)) == 0


@contextlib.contextmanager
def booted():
    """All that the guest writes is lost when it stops."""
    if _is_listening():
        yield Guest()
        return
    assert (CACHE / "disk.img").exists(), "the guest has not been built: run `make test-guest`"
    options = {
        "-accel": "tcg",
        # The guest's clock counts instructions, so the shipped time-outs hold however slow or busy this machine is.
        "-icount": "shift=0",
        "-cpu": "Nehalem",  # The least that NumPy runs on.
        "-m": "4096",
        "-nic": "none",
        "-display": "none",
        "-serial": f"file:{_CONSOLE}",
        "-kernel": CACHE / "root/vmlinuz",
        "-initrd": CACHE / "root/initrd.img",
        "-append": f"root=/dev/vda rw console=ttyS0 quiet systemd.hostname=guest {_FASTER}",
        "-drive": f"file={CACHE / 'disk.img'},format=raw,if=virtio,snapshot=on",
        "-chardev": f"socket,id=agent,path={_SOCKET},server=on,wait=off",
    }
    devices = ("virtio-rng", "virtio-serial", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0")
    words = [word for pair in (*options.items(), *(("-device", each) for each in devices)) for word in pair]
    _CONSOLE.write_text("")
    with subprocess.Popen(["qemu-system-x86_64", "-nodefaults", "-no-reboot", *words]) as qemu:
        try:
            deadline = time.monotonic() + _SECONDS
            while b"login:" not in _CONSOLE.read_bytes():
                assert qemu.poll() is None and time.monotonic() < deadline, f"the guest did not boot; see {_CONSOLE}"
                time.sleep(1)
            yield Guest()
        finally:
            qemu.terminate()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt), booted():
        print("The guest is running. Ctrl-C stops it.", flush=True)
        while True:
            time.sleep(_SECONDS)

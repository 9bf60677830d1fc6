#!/usr/bin/env python3
"""Hold each request until an administrator renames its file in a folder from `.asked` to `.yes` or `.no`.

    RINGYARD_PLUGIN_PORT=7502 python examples/plugins/approval.py approvals/
    ringyard apply -f - <<END
    policies:
      - {name: approval, when: has(request.resources.gpu), url: "http://127.0.0.1:7502/", timeout: none}
    END

A decision stands for that very request, so a new coordinator that asks again gets it at once.
"""

import hashlib
import json
import sys
import time
from functools import partial
from pathlib import Path

from ringyard.plugin import Call, serve

POLL_SECONDS = 0.1


def choose(folder: Path, call: Call) -> list[str]:
    text = json.dumps(call.request, indent=2, sort_keys=True)
    name = f"{call.request['tenant'][:60]}+{call.request['id'][:120]}+{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    asked, yes, no = (folder / f"{name}.{ending}" for ending in ("asked", "yes", "no"))
    if not (yes.exists() or no.exists()):
        asked.write_text(text)
    while asked.exists() and not (yes.exists() or no.exists()):
        time.sleep(POLL_SECONDS)
    return call.hosts if yes.exists() else []


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: approval.py FOLDER")
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    serve(partial(choose, Path(sys.argv[1])))

"""`python start.py FOLDER`. It inherits the folder's lock.

A script, so that it can keep `ringyard/__init__.py` from loading the client into every job's supervisor.
"""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    package = importlib.util.find_spec("ringyard")
    assert package
    sys.modules["ringyard"] = importlib.util.module_from_spec(package)

    from ringyard.agent.job_folder import JobFolder
    from ringyard.agent.supervisor.lifecycle import supervise

    supervise(JobFolder(Path(sys.argv[1])))

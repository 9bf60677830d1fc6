"""End all that a command has started, once its `ringyard run` is gone: `python warden.py NAME=VALUE`.

It waits for the end of its input. A byte before that dismisses it.
"""

import sys

if __name__ == "__main__" and not sys.stdin.buffer.read(1):
    import signal

    from ringyard.agent.supervisor.children import marked, signal_all

    name, _, value = sys.argv[1].partition("=")
    for _attempt in range(10):  # They may fork meanwhile.
        signal_all(marked(name, value), signal.SIGKILL)

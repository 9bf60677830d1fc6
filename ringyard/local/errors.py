"""The one failure of this package."""

from ring.errors import Fault


class LaunchFailed(Fault):
    """A local server could not start, or did not stay up. The detail is one line that says what to do."""

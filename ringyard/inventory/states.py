"""Tell from a table's columns of state whether a host is out of service."""

import re

STATE, SWITCH_OFF, SWITCH_ON = "state", "out of service", "in service"
YES_OR_NO = dict.fromkeys(("yes", "y", "true", "1", "x"), True) | dict.fromkeys(("no", "n", "false", "0", "-"), False)

_HEADERS = {
    STATE: re.compile(r"(host|node|server|machine|device|power|connection|operational)?(state|status)|availability"),
    SWITCH_OFF: re.compile(r"(is|in|under)?(maintenance|quarantine)(mode)?|(is)?(down|offline|disabled|drained)"),
    SWITCH_ON: re.compile(r"(is)?(up|online|enabled|active|available|inservice)"),
}
_SWITCH = YES_OR_NO | {"on": True, "enabled": True, "off": False, "disabled": False}
_OUT_OF_SERVICE = re.compile(
    r"down(?![a-z])|off(line)?(?![a-z])|maint|drain|drng|fail(?!over)|\bfault|error|broken|dead|lost|repair|\brma\b"
    r"|quarantin|disabled|cordoned|decom|retired|planned|stopped|standby|inactive|disconnected|un(reach|avail)able"
    r"|(not|non|out[ _-]?of)[ _-]?(ready|respon|running|available|operational|in[ _]service|service|order)",
    re.IGNORECASE,
)


def kind_of(squeezed_header: str) -> str:
    """What a column with this header says of the host's state, if anything."""
    return next((kind for kind, pattern in _HEADERS.items() if pattern.fullmatch(squeezed_header)), "")


def is_out_of_service(kind: str, cell: str) -> bool:
    if kind == STATE:
        return bool(_OUT_OF_SERVICE.search(cell))
    return _SWITCH.get(cell.lower()) is (kind == SWITCH_OFF)

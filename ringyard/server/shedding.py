"""Know a submission by its bytes, so that a full replica can refuse it for a fraction of the cost of parsing it."""

import re

_PLAIN_HEADERS = (
    rb"(?:connection: keep-alive\r\n"
    rb"|(?!content-length:|transfer-encoding:|connection:|expect:|upgrade:)[a-z0-9-]++:[ -~]*+\r\n)*+"
)
_SUBMISSION = re.compile(
    rb"POST /v1/(?:requests|batch)(?:\?[!-~]*+)? HTTP/1\.1\r\n(?i:%scontent-length: ([0-9]{1,8})\r\n%s)\r\n"
    % (_PLAIN_HEADERS, _PLAIN_HEADERS)
)


def is_one_submission(data: bytes) -> bool:
    """Exactly one whole call, framed beyond doubt. Anything else is left to the real parser."""
    match = _SUBMISSION.match(data)
    return match is not None and match.end() + int(match[1]) == len(data)

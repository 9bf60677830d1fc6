"""The limits on policies and readings. docs/policies.md lists them for users."""

POLICIES = 64
RULE_CHARS = 2_000
RULE_STEPS = 2_000
ASSUMED_ITEMS = 64
"""How long a list or map is taken to be, when a rule's cost is estimated."""
REQUEST_BYTES_IN_HOST_RULE = 1_024
"""What a filter or a score reads of a request is copied for every host."""

HOST_READINGS = 256
SITE_READINGS = 1_024
READING_NAME_CHARS = 128
READING_TEXT_CHARS = 256
READING_SECONDS = 7 * 86400.0
HOSTS_IN_STATE = 5_000

URL_CHARS = 2_000
PLUGIN_SECONDS = 60.0
PLUGIN_CALLS = 64
PLUGIN_CALLS_WITHOUT_TIMEOUT = 1_024
PLUGIN_CALLS_BEHIND_STALL = 256
PLUGIN_LINE_SECONDS = 10.0
PLUGIN_ANSWER_BYTES = 2 * 2**20
"""Beyond twice the size of the call. Parsing an answer holds up the whole replica."""

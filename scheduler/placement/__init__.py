"""Where a request goes: pure decisions on a snapshot."""

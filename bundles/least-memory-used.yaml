# Prefer the host that really uses the smallest share of its memory, whatever is booked on it.
# `ringyard agent` reports the reading. A host without it ranks last.
policies:
  - name: least-memory-used
    priority: 100
    score: -host.metrics.memory_used

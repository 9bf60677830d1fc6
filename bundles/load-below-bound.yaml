# Use only hosts whose one-minute load average is below 0.8 for each core.
# `ringyard agent` reports the reading. A host without it takes no new work.
policies:
  - name: load-below-bound
    priority: 50
    filter: host.metrics.load < 0.8

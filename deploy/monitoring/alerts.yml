# One Prometheus job is one cluster. Test changes with `promtool test rules alerts.test.yml`.
groups:
  - name: ringyard-availability
    rules:
      - alert: RingyardDown
        expr: max by (job) (ringyard_ready) == 0 or max by (job) (up{job=~"ringyard.*"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} is ready. Check the store first.

      - alert: RingyardReplicaDown
        expr: up{job=~"ringyard.*"} == 0 or ringyard_ready == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or is not ready."

      - alert: RingyardStoreUnreachable
        expr: ringyard_store_connected == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store."

      - alert: RingyardPeerUnreachable
        expr: ringyard_ring_unreachable_members > 0 and ringyard_ready == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach a live member. Check --advertise and the network."

      - alert: RingyardRingFlapping
        expr: max by (job) (increase(ringyard_ring_changes_total[15m])) > 4 * max by (job) (ringyard_ring_members)
        labels: {severity: warning}
        annotations:
          summary: The ring of {{ $labels.job }} changes twice as often as a rolling restart explains.

      - alert: RingyardCallsFailing
        expr: sum by (job, code) (rate(ringyard_http_errors_total{code=~"internal|unavailable"}[5m])) > 0.1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Calls to {{ $labels.job }} keep failing as {{ $labels.code }}.

  - name: ringyard-load
    rules:
      - alert: RingyardOverloaded
        expr: sum without (code) (rate(ringyard_http_errors_total{code="busy"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps answering 429."

      - alert: RingyardStoreSlow
        expr: histogram_quantile(0.99, rate(ringyard_store_commit_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Transactions of {{ $labels.instance }} are slow. Check ZooKeeper's disk.

      - alert: RingyardEventLoopLagging
        expr: histogram_quantile(0.9, rate(ringyard_event_loop_lag_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of processor time."

  - name: ringyard-capacity
    rules:
      - alert: RingyardNearlyFull
        expr: sum by (job, resource) (ringyard_free) / sum by (job, resource) (ringyard_capacity) < 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Less than 5% of the {{ $labels.resource }} of {{ $labels.job }} is free on ready hosts.

      - alert: RingyardHostsLost
        expr: sum by (job) (ringyard_hosts{state="lost"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Hosts of {{ $labels.job }} without a heartbeat: {{ $value }}."

      - alert: RingyardLongWait
        expr: max by (job) (ringyard_queue_oldest_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A request in {{ $labels.job }} has waited for over an hour. `ringyard explain` says why.

      - alert: RingyardHistoryBehind
        expr: max by (job) (ringyard_history_lag_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The history of {{ $labels.job }} is not being recorded. `ringyard doctor` says why.

      - alert: RingyardPolicyFailing
        expr: sum by (job) (rate(ringyard_refusals_total{code="policy_failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A failing plug-in makes {{ $labels.job }} refuse requests.

# Each alert is seen to stay quiet, and then to fire. Run: promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: one replica dies, then the other
    interval: 1m
    input_series:
      - series: 'up{job="ringyard",instance="a"}'
        values: 1 0x20
      - series: 'up{job="ringyard",instance="b"}'
        values: 1x10 0x10
      - series: 'ringyard_ready{job="ringyard",instance="b"}'
        values: 1x10 stale
    alert_rule_test:
      - {alertname: RingyardReplicaDown, eval_time: 2m, exp_alerts: []}
      - alertname: RingyardReplicaDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: ringyard, instance: a, severity: warning}
            exp_annotations:
              summary: "a does not answer, or is not ready."
      - {alertname: RingyardDown, eval_time: 9m, exp_alerts: []}
      - alertname: RingyardDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: ringyard, severity: critical}
            exp_annotations:
              summary: "No replica of ringyard is ready. Check the store first."

  - name: the store goes away
    interval: 1m
    input_series:
      - series: 'up{job="ringyard",instance="a"}'
        values: 1x20
      - series: 'ringyard_ready{job="ringyard",instance="a"}'
        values: 1x4 0x15
      - series: 'ringyard_store_connected{job="ringyard",instance="a"}'
        values: 1x4 0x15
      - series: 'ringyard_ring_unreachable_members{job="ringyard",instance="a"}'
        values: 0x4 1x15
    alert_rule_test:
      - {alertname: RingyardStoreUnreachable, eval_time: 5m, exp_alerts: []}
      - alertname: RingyardStoreUnreachable
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: ringyard, instance: a, severity: critical}
            exp_annotations:
              summary: "a cannot reach the store."
      - {alertname: RingyardDown, eval_time: 5m, exp_alerts: []}
      - alertname: RingyardDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: ringyard, severity: critical}
            exp_annotations:
              summary: "No replica of ringyard is ready. Check the store first."
      - {alertname: RingyardPeerUnreachable, eval_time: 15m, exp_alerts: []}

  - name: a live member cannot be reached
    interval: 1m
    input_series:
      - series: 'ringyard_ready{job="ringyard",instance="a"}'
        values: 1x20
      - series: 'ringyard_ring_unreachable_members{job="ringyard",instance="a"}'
        values: 1 0x4 1x10
    alert_rule_test:
      - {alertname: RingyardPeerUnreachable, eval_time: 5m, exp_alerts: []}
      - alertname: RingyardPeerUnreachable
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: ringyard, instance: a, severity: critical}
            exp_annotations:
              summary: "a cannot reach a live member. Check --advertise and the network."

  - name: a rolling restart, then flapping
    interval: 1m
    input_series:
      - series: 'ringyard_ring_members{job="ringyard",instance="a"}'
        values: 3x60
      - series: 'ringyard_ring_changes_total{job="ringyard",instance="a"}'
        values: 0x15 0+2x3 6x20 6+2x15
    alert_rule_test:
      - {alertname: RingyardRingFlapping, eval_time: 25m, exp_alerts: []}
      - alertname: RingyardRingFlapping
        eval_time: 55m
        exp_alerts:
          - exp_labels: {job: ringyard, severity: warning}
            exp_annotations:
              summary: "The ring of ringyard changes twice as often as a rolling restart explains."

  - name: a takeover's errors pass, lasting ones do not
    interval: 1m
    input_series:
      - series: 'ringyard_http_errors_total{job="ringyard",instance="a",code="unavailable"}'
        values: 0 500x20 500+60x20
      - series: 'ringyard_http_errors_total{job="ringyard",instance="a",code="invalid"}'
        values: 0+600x40
    alert_rule_test:
      - {alertname: RingyardCallsFailing, eval_time: 12m, exp_alerts: []}
      - alertname: RingyardCallsFailing
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: ringyard, code: unavailable, severity: critical}
            exp_annotations:
              summary: "Calls to ringyard keep failing as unavailable."

  - name: overload
    interval: 1m
    input_series:
      - series: 'ringyard_http_errors_total{job="ringyard",instance="a",code="busy"}'
        values: 0+600x20
      - series: 'ringyard_http_errors_total{job="ringyard",instance="b",code="busy"}'
        values: 0+6x20
    alert_rule_test:
      - {alertname: RingyardOverloaded, eval_time: 5m, exp_alerts: []}
      - alertname: RingyardOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: ringyard, instance: a, severity: warning}
            exp_annotations:
              summary: "a keeps answering 429."

  - name: a slow store
    interval: 1m
    input_series:
      - series: 'ringyard_store_commit_seconds_bucket{job="ringyard",instance="a",le="0.25"}'
        values: 0x30
      - series: 'ringyard_store_commit_seconds_bucket{job="ringyard",instance="a",le="1.0"}'
        values: 0+60x30
      - series: 'ringyard_store_commit_seconds_bucket{job="ringyard",instance="a",le="+Inf"}'
        values: 0+60x30
      - series: 'ringyard_store_commit_seconds_bucket{job="ringyard",instance="b",le="0.25"}'
        values: 0+60x30
      - series: 'ringyard_store_commit_seconds_bucket{job="ringyard",instance="b",le="1.0"}'
        values: 0+60x30
      - series: 'ringyard_store_commit_seconds_bucket{job="ringyard",instance="b",le="+Inf"}'
        values: 0+60x30
    alert_rule_test:
      - {alertname: RingyardStoreSlow, eval_time: 5m, exp_alerts: []}
      - alertname: RingyardStoreSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: ringyard, instance: a, severity: warning}
            exp_annotations:
              summary: "Transactions of a are slow. Check ZooKeeper's disk."

  - name: a starved replica
    interval: 1m
    input_series:
      - series: 'ringyard_event_loop_lag_seconds_bucket{job="ringyard",instance="a",le="0.25"}'
        values: 0x30
      - series: 'ringyard_event_loop_lag_seconds_bucket{job="ringyard",instance="a",le="1.0"}'
        values: 0+60x30
      - series: 'ringyard_event_loop_lag_seconds_bucket{job="ringyard",instance="a",le="+Inf"}'
        values: 0+60x30
      - series: 'ringyard_event_loop_lag_seconds_bucket{job="ringyard",instance="b",le="0.25"}'
        values: 0+60x30
      - series: 'ringyard_event_loop_lag_seconds_bucket{job="ringyard",instance="b",le="1.0"}'
        values: 0+60x30
      - series: 'ringyard_event_loop_lag_seconds_bucket{job="ringyard",instance="b",le="+Inf"}'
        values: 0+60x30
    alert_rule_test:
      - {alertname: RingyardEventLoopLagging, eval_time: 5m, exp_alerts: []}
      - alertname: RingyardEventLoopLagging
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: ringyard, instance: a, severity: warning}
            exp_annotations:
              summary: "a is short of processor time."

  - name: one full shard is no cause, a full cluster is
    interval: 1m
    input_series:
      - series: 'ringyard_capacity{job="ringyard",instance="a",resource="cpu"}'
        values: 100x80
      - series: 'ringyard_capacity{job="ringyard",instance="b",resource="cpu"}'
        values: 100x80
      - series: 'ringyard_free{job="ringyard",instance="a",resource="cpu"}'
        values: 0x80
      - series: 'ringyard_free{job="ringyard",instance="b",resource="cpu"}'
        values: 50x40 9x40
    alert_rule_test:
      - {alertname: RingyardNearlyFull, eval_time: 39m, exp_alerts: []}
      - alertname: RingyardNearlyFull
        eval_time: 75m
        exp_alerts:
          - exp_labels: {job: ringyard, resource: cpu, severity: warning}
            exp_annotations:
              summary: "Less than 5% of the cpu of ringyard is free on ready hosts."

  - name: lost hosts
    interval: 1m
    input_series:
      - series: 'ringyard_hosts{job="ringyard",instance="a",state="lost"}'
        values: 0x10 2x10
      - series: 'ringyard_hosts{job="ringyard",instance="a",state="cordoned"}'
        values: 5x20
    alert_rule_test:
      - {alertname: RingyardHostsLost, eval_time: 10m, exp_alerts: []}
      - alertname: RingyardHostsLost
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: ringyard, severity: warning}
            exp_annotations:
              summary: "Hosts of ringyard without a heartbeat: 2."

  - name: a long wait
    interval: 1m
    input_series:
      - series: 'ringyard_queue_oldest_seconds{job="ringyard",instance="a"}'
        values: 0+60x80
    alert_rule_test:
      - {alertname: RingyardLongWait, eval_time: 59m, exp_alerts: []}
      - alertname: RingyardLongWait
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: ringyard, severity: warning}
            exp_annotations:
              summary: "A request in ringyard has waited for over an hour. `ringyard explain` says why."

  - name: a history that falls behind
    interval: 1m
    input_series:
      - series: 'ringyard_history_lag_seconds{job="ringyard",instance="a"}'
        values: 1x10 61+60x10
    alert_rule_test:
      - {alertname: RingyardHistoryBehind, eval_time: 10m, exp_alerts: []}
      - alertname: RingyardHistoryBehind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: ringyard, severity: warning}
            exp_annotations:
              summary: "The history of ringyard is not being recorded. `ringyard doctor` says why."

  - name: a failing plug-in
    interval: 1m
    input_series:
      - series: 'ringyard_refusals_total{job="ringyard",instance="a",code="policy_failed"}'
        values: 0x15 0+1x20
      - series: 'ringyard_refusals_total{job="ringyard",instance="a",code="no_room"}'
        values: 0+9x35
    alert_rule_test:
      - {alertname: RingyardPolicyFailing, eval_time: 15m, exp_alerts: []}
      - alertname: RingyardPolicyFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: ringyard, severity: warning}
            exp_annotations:
              summary: "A failing plug-in makes ringyard refuse requests."

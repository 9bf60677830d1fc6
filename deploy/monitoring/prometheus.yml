# Scrapes `ringyard up`. For a cluster of your own, list every replica, and give each cluster a job of its own.
# The alerts find jobs whose names start with "ringyard".
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: ringyard
    static_configs:
      - targets: ["127.0.0.1:7400", "127.0.0.1:7401", "127.0.0.1:7402"]
    # Without --tokens, run Prometheus as the user who ran `ringyard up`.
    # With --tokens, a reader's token. With TLS, also `scheme: https` and a `tls_config`.
    # authorization:
    #   credentials_file: /etc/prometheus/ringyard.token

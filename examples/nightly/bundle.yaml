# Nightly jobs start only while the database has room for them and its name resolves.
probes:
  - name: db-queries
    http: {url: "http://127.0.0.1:7480/stats", field: running_queries}
    every: 500ms
    timeout: 1s
  - name: dns
    dns: {name: db.test, server: "127.0.0.1:7453"}
    every: 500ms
    timeout: 1s

policies:
  - name: database-not-overloaded
    priority: 10
    when: request.tenant == 'nightly'
    gate: site.db_queries < 100
  - name: dns-works
    priority: 20
    when: request.tenant == 'nightly'
    gate: site.dns < 1
    wake_rate: 10

profiles:
  - name: nightly-test
    resources: {cpu: 2, memory: 4Gi}

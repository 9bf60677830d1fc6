# Three ranks that connect to each other and add up their indexes.
#   ringyard submit examples/gang/gang.yaml && ringyard wait sum && ringyard logs sum --index 2
# Each worker's name must be an address at which the others reach it, as a machine's own name usually is.
id: sum
count: 3
resources: {cpu: 0.1, memory: 128Mi}
constraints:
  - {type: spread, by: host}
wait: 10m
max_runtime: 5m
run:
  command: [python3, rank.py]
  files: [rank.py]
  env: {PORT: "29500"}
  gang: true
  retries: 2
  stop_timeout: 1m

# Two instances that workers run. Start one with `ringyard agent --work`, and then:
#   ringyard submit examples/job.yaml
#   ringyard logs greeting --index 1 --follow
id: greeting
count: 2
resources: {cpu: 0.5, memory: 128Mi}
wait: 10m
max_runtime: 5m
profile: greeting
run:
  shell: echo "$WORD from instance $RINGYARD_INDEX on $RINGYARD_HOST"
  env: {WORD: hello}

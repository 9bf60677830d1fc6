# A web service that workers run. docs/guides/service.md has the steps.
id: web
count: 3
resources: {cpu: 0.1, memory: 64Mi}
constraints:
  - {type: apart, by: host, max: 2}
reschedule: true
run:
  shell: |
    echo "instance $RINGYARD_INDEX on $RINGYARD_HOST" > index.html
    exec python3 -m http.server --bind 127.0.0.1 $((FIRST_PORT + RINGYARD_INDEX))
  retries: 100

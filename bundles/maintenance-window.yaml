# Start no new work on Sundays (day 0) from 02:00 to 04:00. What is placed stays, and what waits starts afterwards.
# Any name such as Europe/Berlin can stand for UTC. The annotation `maintenance` lets a request through.
policies:
  - name: maintenance-window
    priority: 10
    when: "!has(request.annotations.maintenance)"
    gate: "!(now.getDayOfWeek('UTC') == 0 && now.getHours('UTC') >= 2 && now.getHours('UTC') < 4)"
    wake_rate: 50

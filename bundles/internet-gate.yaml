# Hold requests with the annotation `needs_internet: true` while the coordinator cannot fetch a page within 3 seconds.
# Put the address of something that your work really needs in place of the URL.
probes:
  - name: internet
    http:
      url: https://example.com/
    every: 10s
    timeout: 3s

policies:
  - name: internet-gate
    priority: 20
    when: request.annotations.needs_internet == true
    gate: site.internet < 3
    wake_rate: 50

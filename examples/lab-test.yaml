# A network test: a server and three clients, each on a host of its own, all in one lab.
id: throughput-test
members:
  - name: server
    resources: {cpu: 8, memory: 16Gi}
    shared: {licence: 1}
    where: {nic: 100g}
  - name: client
    count: 3
    resources: {cpu: 4, memory: 8Gi}
    prefer: {nic: 100g}
constraints:
  - {type: together, by: lab}
  - {type: apart, by: host}

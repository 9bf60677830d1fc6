# The hosts and pools that the requests in this folder need.
x-general: &general
  resources: {cpu: 32, memory: 128Gi, disk: 1Ti}
  reserved: {memory: 4Gi}
x-bench: &bench
  resources: {cpu: 16, memory: 64Gi, disk: 500Gi}
x-trainer: &trainer
  resources: {cpu: 96, memory: 768Gi, disk: 4Ti, gpu: 8, gpu_memory: 640Gi}
  cells:
    - {cpu: 48, memory: 384Gi, gpu: 4}
    - {cpu: 48, memory: 384Gi, gpu: 4}

hosts:
  # Two zones of three racks.
  - {<<: *general, name: a1, labels: {role: service, zone: a, rack: r1, storage: ssd}}
  - {<<: *general, name: a2, labels: {role: service, zone: a, rack: r2, storage: ssd}}
  - {<<: *general, name: a3, labels: {role: service, zone: a, rack: r3}}
  - {<<: *general, name: b1, labels: {role: service, zone: b, rack: r4, storage: ssd}}
  - {<<: *general, name: b2, labels: {role: service, zone: b, rack: r5, storage: ssd}, images: ["shop-api:41"]}
  - {<<: *general, name: b3, labels: {role: service, zone: b, rack: r6}, images: ["shop-api:41"]}
  # Two test labs. Only the larger has a host for each part of a test.
  - {<<: *bench, name: east-1, labels: {role: test, lab: east, nic: 100g}}
  - {<<: *bench, name: east-2, labels: {role: test, lab: east, nic: 100g}}
  - {<<: *bench, name: east-3, labels: {role: test, lab: east, nic: 25g}}
  - {<<: *bench, name: west-1, labels: {role: test, lab: west, nic: 100g}}
  - {<<: *bench, name: west-2, labels: {role: test, lab: west, nic: 25g}}
  - {<<: *bench, name: west-3, labels: {role: test, lab: west, nic: 25g}}
  - {<<: *bench, name: west-4, labels: {role: test, lab: west, nic: 25g}}
  # GPU hosts on two fabrics.
  - {<<: *trainer, name: gpu-1, labels: {role: train, fabric: ib1, model: A100}}
  - {<<: *trainer, name: gpu-2, labels: {role: train, fabric: ib2, model: A100}, images: ["trainer:2.4"]}
  - {<<: *trainer, name: gpu-3, labels: {role: train, fabric: ib2, model: A100}}
  - {<<: *trainer, name: gpu-4, labels: {role: train, fabric: ib2, model: A100}}

pools:
  - {name: net-a, resources: {ip: 30}, where: {zone: a}}
  - {name: net-b, resources: {ip: 30}, where: {zone: b}}
  - {name: san-a, resources: {volume: 800Gi}, where: {zone: a}}
  - {name: san-b, resources: {volume: 4Ti}, where: {zone: b}}
  - {name: uplink-a, resources: {uplink_mbps: 10000}, where: {zone: a}}
  - {name: uplink-b, resources: {uplink_mbps: 10000}, where: {zone: b}}
  - {name: traffic-generator, resources: {licence: 2}, where: {role: test}}

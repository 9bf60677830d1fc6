# A test that needs a pod and a virtual machine. It gets both, or neither. docs/reference/kubernetes.md says how each starts.
id: checkout-test
wait: 30m
max_runtime: 2h
members:
  - name: web
    resources: {cpu: 2, memory: 4Gi}
    where: {ringyard/platform: kubernetes, ringyard/taints: none}
  - name: db
    resources: {cpu: 4, memory: 8Gi}
    where: {ringyard/platform: openstack}

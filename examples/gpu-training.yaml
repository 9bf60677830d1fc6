# A training gang on one fabric. Each worker has four GPUs, with cores and memory from the same NUMA cell.
id: train
members:
  - name: worker
    count: 4
    resources: {cpu: 40, memory: 320Gi, gpu: 4}
    cells: 1
    where: {model: A100}
    image: trainer:2.4
  - name: launcher
    resources: {cpu: 4, memory: 16Gi}
constraints:
  - {type: together, by: fabric}

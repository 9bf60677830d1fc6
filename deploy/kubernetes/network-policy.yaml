# Only replicas reach ZooKeeper, and only ZooKeeper reaches its own quorum.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: zookeeper
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: zookeeper}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: ringyard}
      ports: [{port: 2281}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: zookeeper}
      ports: [{port: 2888}, {port: 3888}]

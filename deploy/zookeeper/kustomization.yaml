# Hands these files to ../kubernetes. A change to one of them restarts the nodes, one at a time.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: zookeeper
    files: [zoo.cfg, start.sh, status.sh]

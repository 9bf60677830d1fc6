# docs/reference/deploy.md has the steps, and the three Secrets that these manifests need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ringyard

replicas:
  - name: ringyard
    count: 3

# Set newName to where you pushed the image.
images:
  - name: ringyard
    newTag: 0.1.0

resources:
  - namespace.yaml
  - replicas.yaml
  - zookeeper.yaml
  - network-policy.yaml
  - ../zookeeper

# docs/reference/kubernetes.md has the steps, and the Secret that these manifests need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ringyard

# Set newName to where you pushed the image.
images:
  - name: ringyard-bridge
    newTag: 0.1.0

resources:
  - rbac.yaml
  - bridge.yaml

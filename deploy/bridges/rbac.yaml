apiVersion: v1
kind: ServiceAccount
metadata:
  name: ringyard-bridge
  namespace: ringyard
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ringyard-bridge
rules:
  # Namespaces are read for the namespaceSelector of affinity terms.
  - {apiGroups: [""], resources: [nodes, pods, namespaces], verbs: [list, watch]}
  # Volumes tie a pod to some nodes, and a node can attach only so many.
  # For a claim that waits for its first pod, the bridge names the claim in a volume, or the node in the claim.
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [list, watch, patch]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes, storageclasses, csidrivers, csistoragecapacities], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/binding, events], verbs: [create]}
  # To say why a pod is pending, and on which node room is being made for it.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # To preempt a pod, and for one that names a request when that ends. Unlike a deletion, it obeys disruption budgets.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ringyard-bridge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ringyard-bridge}
subjects:
  - {kind: ServiceAccount, name: ringyard-bridge, namespace: ringyard}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ringyard-bridge
  namespace: ringyard
rules:
  # RBAC cannot limit `create` to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ringyard-bridge], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ringyard-bridge
  namespace: ringyard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ringyard-bridge}
subjects:
  - {kind: ServiceAccount, name: ringyard-bridge, namespace: ringyard}

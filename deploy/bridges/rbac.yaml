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
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/binding, events], verbs: [create]}
  # To say why a pod is pending.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # Only for a pod that names a request, when that request ends.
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

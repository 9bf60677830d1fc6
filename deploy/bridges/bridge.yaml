apiVersion: apps/v1
kind: Deployment
metadata:
  name: ringyard-bridge
spec:
  replicas: 2  # One holds the lease and works; the other stands by.
  selector:
    matchLabels: {app.kubernetes.io/name: ringyard-bridge}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ringyard-bridge}
    spec:
      serviceAccountName: ringyard-bridge
      enableServiceLinks: false  # They would add variables that begin with RINGYARD_.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: ringyard-bridge}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: bridge
          image: ringyard-bridge
          args: [bridge, kubernetes, "--lease-namespace=$(NAMESPACE)", --token-file=/etc/ringyard/token]
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: RINGYARD_URL, value: "https://ringyard.ringyard.svc:7400"}
            - {name: RINGYARD_CA, value: /etc/ringyard/ca.crt}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/ringyard, readOnly: true}
      volumes:
        - name: credentials
          secret:
            secretName: ringyard-bridge
            items: [{key: ca.crt, path: ca.crt}, {key: token, path: token}]

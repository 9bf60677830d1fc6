apiVersion: v1
kind: Service
metadata:
  name: postgresql
spec:
  selector: {app.kubernetes.io/name: postgresql}
  ports:
    - {name: postgresql, port: 5432, targetPort: postgresql}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgresql
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: postgresql}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: ringyard}
      ports: [{port: 5432}]
---
# One server: placement never waits for it, and the history catches up after a restart.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgresql
spec:
  serviceName: postgresql
  selector:
    matchLabels: {app.kubernetes.io/name: postgresql}
  template:
    metadata:
      labels: {app.kubernetes.io/name: postgresql}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgresql
          image: postgres:17
          command: [sh, /opt/ringyard-postgresql/start.sh]
          ports:
            - {name: postgresql, containerPort: 5432}
          env:
            - {name: POSTGRESQL_DATA, value: /var/lib/postgresql/data}
            - {name: POSTGRESQL_SECRETS, value: /etc/ringyard/postgresql}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          readinessProbe:
            exec:
              command: [pg_isready, --host, /tmp/postgresql]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: scripts, mountPath: /opt/ringyard-postgresql, readOnly: true}
            - {name: secrets, mountPath: /etc/ringyard/postgresql, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: scripts
          configMap: {name: postgresql}
        - name: secrets
          secret: {secretName: ringyard-postgresql, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}

# The nodes must find each other before any of them is ready.
apiVersion: v1
kind: Service
metadata:
  name: zookeeper
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: zookeeper}
  ports:
    - {name: clients, port: 2281}
    - {name: quorum, port: 2888}
    - {name: election, port: 3888}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: zookeeper
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: zookeeper}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: zookeeper
spec:
  replicas: 3  # Not for scaling: ZOOKEEPER_SERVERS and RINGYARD_STORE list these three.
  ordinals: {start: 1}
  serviceName: zookeeper
  podManagementPolicy: Parallel  # In order, the first would wait for a quorum for ever.
  minReadySeconds: 30
  selector:
    matchLabels: {app.kubernetes.io/name: zookeeper}
  template:
    metadata:
      labels: {app.kubernetes.io/name: zookeeper}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        # A rule: two on one machine would make that machine the quorum.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: zookeeper}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: zookeeper}
      containers:
        - name: zookeeper
          image: zookeeper:3.8
          command: [sh, /opt/ringyard-zookeeper/start.sh]
          ports:
            - {name: clients, containerPort: 2281}
            - {name: quorum, containerPort: 2888}
            - {name: election, containerPort: 3888}
          env:
            - name: ZOOKEEPER_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: ZOOKEEPER_SERVERS
              value: "zookeeper-1.zookeeper.$(POD_NAMESPACE).svc,\
                zookeeper-2.zookeeper.$(POD_NAMESPACE).svc,\
                zookeeper-3.zookeeper.$(POD_NAMESPACE).svc"
            - {name: ZOOKEEPER_DATA, value: /data}
            - {name: ZOOKEEPER_SECRETS, value: /etc/ringyard/zookeeper}
            - {name: ZOOKEEPER_HEAP, value: 3g}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          # Liveness ignores the quorum, since restarting the survivors cannot bring that back.
          startupProbe:
            exec: {command: [bash, /opt/ringyard-zookeeper/status.sh, ruok]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            exec: {command: [bash, /opt/ringyard-zookeeper/status.sh, ruok]}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            exec: {command: [bash, /opt/ringyard-zookeeper/status.sh, srvr]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: files, mountPath: /opt/ringyard-zookeeper, readOnly: true}
            - {name: secrets, mountPath: /etc/ringyard/zookeeper, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: files
          configMap: {name: zookeeper}
        - name: secrets
          secret: {secretName: ringyard-zookeeper, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}

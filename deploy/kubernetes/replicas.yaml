apiVersion: v1
kind: Service
metadata:
  name: ringyard
spec:
  selector: {app.kubernetes.io/name: ringyard}
  ports:
    - {name: https, port: 7400, targetPort: https}
---
# Gives each replica a name of its own. Peers need it before the replica is ready, and until it has left.
apiVersion: v1
kind: Service
metadata:
  name: ringyard-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: ringyard}
  ports:
    - {name: https, port: 7400, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ringyard
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # A replica stores nothing, so an unready one need not block a drain.
  selector:
    matchLabels: {app.kubernetes.io/name: ringyard}
---
# A StatefulSet for its lasting names: a replica's name decides its slice.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ringyard
spec:
  serviceName: ringyard-peers
  podManagementPolicy: Parallel
  minReadySeconds: 10  # Lets the ring settle between the steps of an upgrade.
  selector:
    matchLabels: {app.kubernetes.io/name: ringyard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ringyard}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would add variables that begin with RINGYARD_.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      affinity:
        # A wish, so that there may be more replicas than nodes.
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: ringyard}
            - weight: 50
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: ringyard}
      initContainers:
        # DNS may still hold the last pod's address. Joining then would take a slice that no peer can reach.
        - name: wait-for-own-name
          image: ringyard
          command:
            - sh
            - -c
            - |
              until getent ahosts "$PEER_NAME" | grep -qwF "$POD_IP"; do
                echo "waiting until $PEER_NAME is $POD_IP"
                sleep 1
              done
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: PEER_NAME, value: "$(POD_NAME).ringyard-peers.$(POD_NAMESPACE).svc"}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: replica
          image: ringyard
          ports:
            - {name: https, containerPort: 7400}
          env:
            - name: RINGYARD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: RINGYARD_ADVERTISE
              value: https://$(RINGYARD_NAME).ringyard-peers.$(POD_NAMESPACE).svc:7400
            - name: RINGYARD_STORE
              value: "zk://zookeeper-1.zookeeper.$(POD_NAMESPACE).svc:2281,\
                zookeeper-2.zookeeper.$(POD_NAMESPACE).svc:2281,\
                zookeeper-3.zookeeper.$(POD_NAMESPACE).svc:2281/ringyard"
            - {name: RINGYARD_TOKENS, value: /etc/ringyard/tokens/tokens}
            - {name: RINGYARD_TLS_CERT, value: /etc/ringyard/replica/tls.crt}
            - {name: RINGYARD_TLS_KEY, value: /etc/ringyard/replica/tls.key}
            - {name: RINGYARD_TLS_CA, value: /etc/ringyard/replica/ca.crt}
            - {name: RINGYARD_ZOOKEEPER_AUTH_FILE, value: /etc/ringyard/replica/zookeeper-auth}
            - {name: RINGYARD_ZOOKEEPER_TLS_CA, value: /etc/ringyard/replica/zookeeper-ca.crt}
            - {name: RINGYARD_ZOOKEEPER_TLS_CERT, value: /etc/ringyard/replica/zookeeper-client.crt}
            - {name: RINGYARD_ZOOKEEPER_TLS_KEY, value: /etc/ringyard/replica/zookeeper-client.key}
          # No CPU limit: a throttled replica misses heartbeats, and loses its slice.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          # Liveness ignores ZooKeeper, since restarting a replica cannot bring that back.
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Every replica is unready for a moment when the ring changes, so one failed probe proves little.
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          # From SIGTERM on, new calls get 503. So first let the Service stop sending any, and let open ones end:
          # a call can take 15 s plus the solve budget.
          lifecycle:
            preStop:
              sleep: {seconds: 25}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/ringyard/replica, readOnly: true}
            - {name: tokens, mountPath: /etc/ringyard/tokens, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: ringyard-replica, defaultMode: 0440}
        - name: tokens
          secret: {secretName: ringyard-tokens, defaultMode: 0440}
        - name: tmp
          emptyDir: {}

# The cluster of ../kubernetes with history, in a PostgreSQL of its own. docs/reference/history.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ringyard

resources:
  - ../kubernetes
  - ../postgresql
  - postgresql.yaml

patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: {name: ringyard, namespace: ringyard}
      spec:
        template:
          spec:
            containers:
              - name: replica
                env:
                  - {name: RINGYARD_HISTORY, value: "postgresql://ringyard@postgresql/ringyard?service=history"}
                  - {name: PGSERVICEFILE, value: /etc/ringyard/replica/pg_service.conf}
                  - {name: PGSSLROOTCERT, value: /etc/ringyard/replica/ca.crt}

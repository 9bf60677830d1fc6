#!/bin/sh
# A --fault-command for deploy/kubernetes: delete one replica's pod without its grace period. The StatefulSet replaces it.
# Set CHAOS_CONTEXT to the staging cluster's context. The current one is not used, as production has the same pod names.
set -eu
kubectl --context "$CHAOS_CONTEXT" --namespace "${CHAOS_NAMESPACE:-ringyard}" delete pod "$CHAOS_REPLICA" --now

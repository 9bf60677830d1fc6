#!/bin/sh
# A --fault-command for deploy/compose: kill -9 one replica, and start it again. Its name is CONTAINER-PORT.
set -eu
container=${CHAOS_REPLICA%-*}
docker kill "$container"
sleep 5
# Docker's restart policy does not apply to a container that was killed by hand.
docker start "$container"

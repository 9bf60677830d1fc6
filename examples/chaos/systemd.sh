#!/bin/sh
# A --fault-command for deploy/systemd: kill -9 one replica. Its unit restarts it.
# It needs ssh and sudo without a password. The unit names each replica MACHINE-PORT.
set -eu
ssh -o BatchMode=yes "${CHAOS_REPLICA%-*}" sudo -n systemctl kill --signal=KILL "ringyard@${CHAOS_REPLICA##*-}.service"
sleep 5

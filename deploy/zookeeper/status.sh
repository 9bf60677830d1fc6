#!/bin/bash
# Ask the ZooKeeper node on this machine how it is. Usage: status.sh [srvr|ruok|mntr|conf]
# `srvr` succeeds only while the node is part of a quorum; `ruok` whenever it answers.
set -eu
question=${1:-srvr}

exec 3<>"/dev/tcp/${ZOOKEEPER_STATUS_ADDRESS:-127.0.0.1}/2181"
printf %s "$question" >&3
answer=$(timeout 4 cat <&3)
echo "$answer"
case $question in
srvr) [[ $answer == *"Mode: "* ]] ;;
*) [[ -n $answer ]] ;;
esac

#!/bin/sh
# Build, test and deploy. Each step starts once the one before has succeeded, and the last waits for a gate too.
# The argument is a folder that all workers share. The status is 0 only if the program was deployed.
set -eu
shared=$(cd "${1:?give a folder that the workers share}" && pwd)
cd "$(dirname "$0")"

ringyard apply -f gate.yaml
ringyard release deploy test build
ringyard submit --id build --cpu 0.5 --wait 1h --no-block --with-file greet.py \
    -- python3 -m zipapp . --main greet:main --output "$shared/greet.pyz"
ringyard submit --id test --cpu 0.5 --after build --retries 1 --env "SHARED=$shared" \
    -- sh -c 'test "$(python3 "$SHARED/greet.pyz")" = hello'
ringyard submit --id deploy --cpu 0.5 --after test \
    -- cp "$shared/greet.pyz" "$shared/live.pyz"
ringyard wait build test deploy

#!/bin/sh
# Rewrite constraints.txt from a fresh install, keeping the pins that still apply. Usage: update-pins.sh PYTHON
# Use the oldest Python that we support: its choices also install on later ones.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1" -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
{
    echo "# The versions that the Makefile installs. Written by 'make pins'."
    "$work/venv/bin/pip" freeze --exclude-editable
} >"$work/constraints.txt"
cp "$work/constraints.txt" constraints.txt

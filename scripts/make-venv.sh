#!/bin/sh
# Make a virtual environment with pip in it. Usage: make-venv.sh PYTHON FOLDER
set -eu
python=$1 folder=$2

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Ringyard needs Python 3.11 or later; name one, as in: make run PYTHON=python3.12" >&2
    exit 1
fi
# Debian ships this part of Python as a package of its own.
"$python" -c 'import ensurepip' 2>/dev/null || sh "$(dirname "$0")/apt-install.sh" python3-venv
"$python" -m venv "$folder"

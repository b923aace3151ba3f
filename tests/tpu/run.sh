#!/bin/sh
# Runs the TPU tests on plain TensorFlow, and then on tensorflow-tpu in an environment of its own.
#
#     sh tests/tpu/run.sh PYTHON [pytest's options]
#
# PYTHON has this package's `test` and `bench` extras. Its jaxlib serves both runs.
set -eu
JAXLIB_PYTHON=$("$1" -c 'import sys; print(sys.executable)')
shift
cd "$(dirname "$0")/../.."
export JAXLIB_PYTHON TPU_SKIP_MDS_QUERY=1 NO_GCE_CHECK=true

venv=${TPU_VENV:-.venv-tpu}
if ! cmp -s tests/tpu/requirements.txt "$venv/requirements.txt"; then
    "$JAXLIB_PYTHON" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet -r tests/tpu/requirements.txt
    # Without its dependencies, because libtpu serves only real hardware.
    "$venv/bin/python" -m pip install --quiet --no-deps tensorflow-tpu==2.20.0
    cp tests/tpu/requirements.txt "$venv/requirements.txt"
fi

"$JAXLIB_PYTHON" -m pytest -m "" tests/tpu "$@"
# That wheel is built to look for a cloud's metadata server, so it gets no network but loopback.
unshare --map-root-user --net "$venv/bin/python" -m pytest -m "" tests/tpu "$@"

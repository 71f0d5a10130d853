#!/bin/sh
# Run the GPU checks with $PYTHON, which must have PyTorch. If gpu-pack/ is there, all else comes from it.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
# Each check starts several Pythons, and each would compile the same modules again.
unset PYTHONDONTWRITEBYTECODE

if [ -d gpu-pack ]; then
    target=$("$python" -c 'import platform, sys; print("python%d.%d-" % sys.version_info[:2] + platform.machine())')
    if [ ! -f "gpu-pack/$target.tar.xz" ]; then
        echo "gpu-pack/ has no $target.tar.xz: run \`make gpu-pack\` for that Python where there is a package index." >&2
        exit 2
    fi
    unpacked=$(mktemp -d)
    trap 'rm -rf "$unpacked"' EXIT
    "$python" -W ignore -m tarfile --extract "gpu-pack/$target.tar.xz" "$unpacked"
    cp "$unpacked/edge_agent/ebpf/compiled.json" edge_agent/ebpf/
    # The checkout comes first, so that a change to it needs no new pack.
    export PYTHONPATH="$PWD:$unpacked${PYTHONPATH:+:$PYTHONPATH}" PATH="$unpacked/bin:$PATH"
fi
"$python" -m tests.gpu_checks "$@"

#!/bin/sh
# What both images run: install torch and zsdugp with the Python that is named. TORCH_VERSION and TORCH_INDEX choose
# torch's build. NumPy and SciPy stay as they are, since Gadgetron is compiled against them.
set -eu
python=$1
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT

"$python" -m pip list --format=freeze | sed -n '/^numpy==/p; /^scipy==/p' >"$pins"
"$python" -m pip install --no-cache-dir --constraint "$pins" --index-url "$TORCH_INDEX" "torch==$TORCH_VERSION"
"$python" -m pip install --no-cache-dir --constraint "$pins" "$(dirname "$0")/..[pacs]"

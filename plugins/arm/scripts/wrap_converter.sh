#!/usr/bin/env bash
# Run Arm's VGF converter on a system whose glibc is older than 2.38. Needs micromamba, and the vgf extra installed
# in the active Python environment. Prints the value for MODEL_CONVERTER_PATH:
#
#   export MODEL_CONVERTER_PATH=$(plugins/arm/scripts/wrap_converter.sh FOLDER)
set -euo pipefail
folder=$(realpath -m "${1:?Give a folder to install into.}")
converter=$(python -c '
import importlib.metadata as metadata
files = metadata.files("ai_ml_sdk_model_converter")
print(max((file.locate() for file in files if file.name == "model-converter"), key=lambda path: path.stat().st_size))')
if [ ! -d "$folder/conda-meta" ]; then
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge sysroot_linux-64=2.39 libstdcxx >&2
fi
libraries="$folder/x86_64-conda-linux-gnu/sysroot/lib64"
printf '#!/usr/bin/env bash\nexec %q --library-path %q %q "$@"\n' \
    "$libraries/ld-linux-x86-64.so.2" "$libraries:$folder/lib" "$converter" > "$folder/model-converter"
chmod +x "$folder/model-converter"
echo "$folder/model-converter"

#!/usr/bin/env bash
# Usage: arm-python.sh DIRECTORY
# Create DIRECTORY/python: conda-forge's aarch64 Python under qemu, with a fog node's packages.
# DIRECTORY/runtimes has what other models need, for PYTHONPATH. System packages do not change.
set -euo pipefail
mkdir -p "$1"
target=$(cd "$1" && pwd)
sysroot=$target/sysroot
repository=$(dirname "$0")/..
version=$(cat "$repository/.python-version")
temporary=$(mktemp -d)
trap 'rm -rf "$temporary"' EXIT

# unpack_packages ARCHITECTURE DESTINATION PACKAGE...: with dependencies, from a private apt state.
unpack_packages() {
    local state=$temporary/$1 destination=$2
    mkdir -p "$state/lists/partial" "$state/archives/partial" "$destination"
    touch "$state/status"
    local apt=(apt-get -qq -oAPT::Architecture="$1" -oAPT::Architectures="$1"
        -oDir::State="$state" -oDir::State::status="$state/status" -oDir::Cache="$state"
        -oAPT::Sandbox::User="$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" --yes --download-only --no-install-recommends install "${@:3}"
    find "$state/archives" -name '*.deb' -exec dpkg-deb --extract {} "$destination" \;
}
unpack_packages "$(dpkg --print-architecture)" "$temporary/qemu" qemu-user-static
cp "$temporary/qemu/usr/bin/qemu-aarch64-static" "$target/qemu"
unpack_packages arm64 "$sysroot" libgomp1 libstdc++6
micromamba create --quiet --yes --no-pyc --prefix "$target/prefix" --platform linux-aarch64 \
    --override-channels --channel conda-forge "python=$version"

pip_install=(pip install --quiet --upgrade --only-binary :all: --python-version "$version")
for glibc in {17..36}; do pip_install+=(--platform "manylinux_2_${glibc}_aarch64"); done
pip_install+=(--platform manylinux2014_aarch64)
"${pip_install[@]}" --target "$target/packages" --group "$repository/pyproject.toml:node"
pip_install+=(--target "$target/runtimes" --no-compile)
# pip would pick torch's dependencies for this machine's CPU, including CUDA.
"${pip_install[@]}" --no-deps torch==2.9.1
"${pip_install[@]}" onnxruntime pyarrow filelock fsspec jinja2 networkx sympy typing-extensions

# The libraries read /proc/cpuinfo, and must not find this machine's.
mkdir -p "$sysroot/proc"
for ((cpu = 0; cpu < $(nproc --all); cpu++)); do
    printf '%s\t: %s\n' processor "$cpu" Features 'fp asimd evtstrm crc32 cpuid' \
        'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x0 'CPU part' 0xd03 \
        'CPU revision' 4
    echo
done >"$sysroot/proc/cpuinfo"

cat >"$target/python" <<LAUNCHER
#!/bin/sh
export PYTHONHOME="$target/prefix" PYTHONPATH="$target/packages\${PYTHONPATH:+:\$PYTHONPATH}"
exec "$target/qemu" -0 "$target/python" -L "$sysroot" "$target/prefix/bin/python$version" "\$@"
LAUNCHER
chmod +x "$target/python"

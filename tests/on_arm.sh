#!/usr/bin/env bash
# Check the kernels' NEON paths on an x86 Debian 12 with qemu-user: Arm's Python, torch and Numba, all emulated.
# Usage: tests/on_arm.sh FOLDER. What is downloaded there is used again.
set -euo pipefail
mkdir -p "$1"
folder=$(realpath "$1")
cd "$(dirname "$0")/.."

if [ ! -d "$folder/packages" ]; then
  # apt keeps its state in the folder, so the system is left as it is.
  mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial"
  touch "$folder/apt/status"
  # Debian 13's Python is the first that reads this project's syntax.
  keys=/usr/share/keyrings/debian-archive-keyring.gpg
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
  echo "deb [signed-by=$keys] $mirror trixie main" > "$folder/apt/sources.list"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State=$folder/apt"
    -o "Dir::State::status=$folder/apt/status" -o "Dir::Cache=$folder/apt"
    -o "Dir::Etc::SourceList=$folder/apt/sources.list" -o Dir::Etc::SourceParts=-)
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends -o "Dir::Cache::archives=$folder/apt/archives" \
    python3.13 libstdc++6 libgomp1
  for package in "$folder"/apt/archives/*.deb; do dpkg -x "$package" "$folder/root"; done
  ln -sfn usr/lib "$folder/root/lib"  # where programs look for the loader
  # Later Arm wheels of torch need CUDA's libraries. The checks use only its oldest operations.
  pip=(pip install --quiet --target "$folder/packages" --only-binary :all: --python-version 3.13
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
  "${pip[@]}" filelock numba safetensors sympy typing_extensions
  "${pip[@]}" --no-deps torch==2.10.0
fi

# The second has the instruction that multiplies bytes, as Apple's processors do.
for features in +neon +neon,+dotprod; do
  PYTHONPATH="$folder/packages" NUMBA_CACHE_DIR="$folder/compiled" NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES=$features \
    OMP_NUM_THREADS=1 qemu-aarch64 -cpu neoverse-n1 -L "$folder/root" "$folder/root/usr/bin/python3.13" -c "
import platform
from tests.support.matrices import check_codes, check_values
print(platform.machine(), '$features', len(check_values(60)), 'kinds of values,', len(check_codes(60)), 'of codes: passed')"
done

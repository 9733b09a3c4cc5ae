#!/bin/sh
# Runs the codec's fuzzer on 64-bit ARM under qemu-user, and the same cases on this machine. On ARM, neon must agree
# with scalar, and both machines must print the same digest of every byte, float and verdict.
#
#     csrc/fuzz/arm.sh [CASES [SEED]]
set -eu
cases=${1:-600} seed=${2:-1} cross=${CROSS_CC:-aarch64-linux-gnu-gcc} qemu=${QEMU:-qemu-aarch64}
case "$cases$seed" in
*[!0-9]*)
    echo "usage: $0 [CASES [SEED]]" >&2
    exit 2
    ;;
esac
for tool in "$cross" "$qemu"; do
    command -v "$tool" >/dev/null && continue
    echo "$tool is missing: on Debian, install gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user" >&2
    exit 2
done
cd "$(dirname "$0")/../.."
mkdir -p build
set -- -std=c11 -ffp-contract=off -Wall -Wextra -Werror '-DREPLAY="csrc/fuzz/arm.sh 1"' csrc/*.c csrc/fuzz/fuzz.c -lm

# -O3, as the library is built: much of the NEON code comes from the vectoriser.
"$cross" -O3 -static "$@" -o build/fuzz-arm
arm=$("$qemu" build/fuzz-arm 0 "$seed" "$cases")
printf 'ARM: %s\n' "$arm"
"${CC:-gcc}" -O1 "$@" -o build/fuzz-host
host=$(build/fuzz-host 0 "$seed" "$cases")
printf 'this machine: %s\n' "$host"

case "$arm" in
"scalar neon agree"*) ;;
*)
    echo "the ARM build has no neon back end" >&2
    exit 1
    ;;
esac
if [ "${arm##*digest}" != "${host##*digest}" ]; then
    echo "ARM and this machine give different results" >&2
    exit 1
fi

#!/bin/sh
# Compiles the codec for 64-bit Windows with mingw, into a DLL and into the fuzzer. If wine is installed, the fuzzer
# runs there and on this machine, and both must print the same digest of every byte, float and verdict.
#
#     csrc/cross/windows.sh
set -eu
mingw=x86_64-w64-mingw32
if ! command -v $mingw-gcc >/dev/null; then
    echo "$mingw-gcc is missing: on Debian, install gcc-mingw-w64-x86-64-win32" >&2
    exit 2
fi
cd "$(dirname "$0")/../.."
out=$PWD/build/windows
mkdir -p "$out"
set -- -std=c11 -ffp-contract=off -Wall -Wextra -Werror

# The flags of csrc/build_ffi.py, which gives the reasons.
$mingw-gcc "$@" -O3 -Wa,-muse-unaligned-vector-move -static -shared csrc/*.c -o "$out/swarm.dll"
$mingw-gcc "$@" -O1 csrc/fuzz/fuzz.c "$out/swarm.dll" -o "$out/fuzz.exe"

if [ "$(uname -m)" != x86_64 ] || ! command -v wine >/dev/null; then
    echo "compiled for Windows, but not run: that takes wine on x86-64"
    exit 0
fi
# Not in the checkout: it holds a link to the root, which setuptools would follow in search of packages.
prefix=$(mktemp -d)
trap 'wineserver --wait; rm -rf "$prefix"' EXIT
export WINEPREFIX="$prefix" WINEDEBUG=-all
wine "$out/fuzz.exe" 0 1 600 >"$out/there.txt"
"${CC:-gcc}" "$@" -O1 csrc/*.c csrc/fuzz/fuzz.c -lm -o "$out/fuzz-host"
"$out/fuzz-host" 0 1 600 >"$out/here.txt"
diff --strip-trailing-cr "$out/here.txt" "$out/there.txt"
echo "under wine, as on this machine: $(cat "$out/here.txt")"

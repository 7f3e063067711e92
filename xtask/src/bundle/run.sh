#!/bin/sh
# Checks and measures Ebbtide on this machine's GPUs. `sh run.sh --help` lists the options.
set -eu

archive=$(dirname "$0")/files.tar.xz
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
# A shell that a signal ends would skip the trap above.
trap 'kill "${runner:-}" 2>/dev/null || true; exit 130' HUP INT TERM
# The checks run in another folder.
case ${PYTHON:-} in [!/]*/*) PYTHON=$PWD/$PYTHON ;; esac

# Small container images have no xz, but Python can read the format too.
if command -v xz >/dev/null; then
  xz --decompress --stdout <"$archive" | tar -xf - -C "$folder"
else
  "${PYTHON:-python3}" -W ignore -m tarfile --extract "$archive" "$folder"
fi
# The programs have no symbols, so a backtrace would only bury a panic's message.
RUST_BACKTRACE=0 "$folder/bin/xtask" run-bundle "$folder" "$@" &
# A shell runs its traps during `wait`, but not during a command in the foreground.
runner=$!
wait "$runner"

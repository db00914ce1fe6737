#!/bin/sh
# Installs what the tests need to stand in for other machines' processors.
set -eu
packages="qemu-user g++-aarch64-linux-gnu libsimde-dev"
if command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null &&
    [ -d /usr/include/simde ]; then
    exit 0
elif [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $packages >/dev/null
else
    echo "Other processors are tested only with: $packages"
fi

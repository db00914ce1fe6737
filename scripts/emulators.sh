#!/bin/sh
# Installs what the tests need to stand in for other machines: their processors, and a Mac's compiler.
set -eu
packages="qemu-user g++-aarch64-linux-gnu libsimde-dev clang libc++-dev libc++abi-dev"
if command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null &&
    [ -d /usr/include/simde ] &&
    clang++ -stdlib=libc++ -E -x c++ -include span /dev/null >/dev/null 2>&1; then
    exit 0
elif [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $packages >/dev/null
else
    echo "Other processors and compilers are tested only with: $packages"
fi

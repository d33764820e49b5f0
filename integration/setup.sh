#!/bin/sh
# Installs the Debian packages that `make demo` or `make test` lacks. On other
# systems it only lists them.
#
#   setup.sh build|demo|test
set -eu
PATH=$PATH:/usr/sbin:/sbin

guest="qemu-system-x86 busybox-static kmod iproute2 xz-utils zstd"
# Go needs the certificates to download modules.
certificates=ca-certificates
compilers="git make gcc libc6-dev libelf-dev"
peers="ibverbs-providers ibverbs-utils rdmacm-utils libibverbs-dev librdmacm-dev libibumad-dev libibmad-dev
	perftest infiniband-diags ibsim-utils opensm tshark strace qemu-user e2fsprogs python3 libpython3-dev"

case ${1-} in
build)
	[ ! -s /etc/ssl/certs/ca-certificates.crt ] && command -v apt-get >/dev/null || exit 0
	packages=$certificates
	;;
demo) packages=$guest ;;
test) packages="$guest $certificates $compilers $peers" ;;
*)
	echo "usage: $0 build|demo|test" >&2
	exit 2
	;;
esac

release() {
	[ ! -r /etc/os-release ] || sed -n "s/^$1=//p" /etc/os-release | tr -d '"'
}

if [ "$(release ID)" != debian ]; then
	echo "This is not Debian, so nothing is installed. Install your system's equivalents of:" >&2
	# shellcheck disable=SC2086
	printf '  %s\n' $packages >&2
	echo "and give the guest a kernel by path (see docs/guest.md)." >&2
	exit 0
fi

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		echo "There is no sudo. As root, run: apt-get update${missing:+ && apt-get install$missing}" >&2
		exit 1
	fi
}

missing=
for package in $packages; do
	case $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) in
	installed*) ;;
	*) missing="$missing $package" ;;
	esac
done

# The guest's kernels are found through apt's lists, which an image may lack.
kernel=linux-image-amd64
[ "$(release VERSION_ID)" != 12 ] || kernel=linux-image-6.12-amd64
known() { apt-cache show "$kernel" >/dev/null 2>&1; }
if [ -n "$missing" ] || ! known; then
	# One broken source fails the update, although Debian's own lists have come.
	as_root apt-get -qq update || echo "apt-get update failed; going on with the lists that there are." >&2
	[ "$1" = build ] || known ||
		echo "apt knows no $kernel. Debian 12 has it in bookworm-security, which apt's sources must name." >&2
fi

if [ -n "$missing" ]; then
	echo "Installing:$missing"
	case "$missing " in
	*" opensm "*)
		if [ -d /run/systemd/system ]; then
			echo "Masking opensm.service, which would start managing any real fabric. The tests start their own."
			as_root systemctl mask opensm.service
		fi
		;;
	esac
	# shellcheck disable=SC2086
	as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=300 \
		install --no-install-recommends $missing >/dev/null
fi

if [ "$1" = test ] && [ "$(release VERSION_ID)" != 12 ]; then
	echo "Only Debian 12 has kernel 6.1. Here, use: make test-all TESTFLAGS='-kernel 6.12'" >&2
fi

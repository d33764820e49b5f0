#!/.guest/busybox sh
# Stages faults on an emulated adapter, and reads its counts. docs/guest.md lists the actions.
set -e
bb=/.guest/busybox
. /.guest/settings # sets ip, rdma and devlink

fail() {
	echo "rdmaadapter: $1" >&2
	exit 2
}

[ $# -ge 2 ] || fail "usage: rdmaadapter DEVICE down|up|drop|pass|hold|release|delay MICROSECONDS|exhaust|fatal|remove|restore|commands|blueflames"
while read -r device slot driver link addr addr6 && [ "$device" != "$1" ]; do :; done </.guest/adapters
[ -n "$device" ] || fail "there is no emulated adapter named $1"
pci=/sys/bus/pci/devices/$slot
port=$pci/infiniband/$device/ports/1

# These offsets in the configuration space are those of the emulator's pci/control.go.
down=192 dropping=193 holding=194 exhausted=195 broken=196 delay=200 leaving=204 commands=208 blueflames=212

# put OFFSET BYTE...
put() {
	offset=$1
	shift
	printf "$(printf '\\%o' "$@")" | $bb dd of="$pci/config" bs=1 seek="$offset" conv=notrunc status=none
}

get() { $bb od -An -j "$1" -N "$2" -t "u$2" "$pci/config"; }

await() {
	what=$1 tries=3000
	shift
	until "$@"; do
		[ $((tries -= 1)) -gt 0 ] || fail "gave up waiting for $what of $device"
		$bb usleep 20000
	done
}

# says FILE TEXT
says() { { read -r text <"$1"; } 2>/dev/null && [ "$text" = "$2" ]; }

# An IPoIB interface has no carrier until it has joined its broadcast group.
await_port() {
	await "the port" says "$port/state" "4: ACTIVE"
	await "the carrier" says "/sys/class/net/$link/carrier" 1
}

configure() {
	for node in "$pci"/infiniband_verbs/*; do
		$bb chmod 666 "/dev/infiniband/${node##*/}" # as udev would
	done
	[ -n "$link" ] || return 0
	case $link in
	eth*) mtu="mtu 9000" ;;
	esac
	"$ip" -b - <<-END
		link set $link ${mtu-} up
		addr replace $addr/24 dev $link
		addr replace $addr6/64 dev $link nodad
	END
	await_port
	[ -z "${mtu-}" ] || await "the GIDs" says "$port/gid_attrs/types/5" "RoCE v2"
}

only_mlx5() { [ "$driver" = mlx5_core ] || fail "$device cannot do that, since the efa driver would take no notice"; }

case $2 in
down)
	only_mlx5
	put $down 1
	await "the port" says "$port/state" "1: DOWN"
	;;
up)
	only_mlx5
	put $down 0
	await_port
	;;
drop) put $dropping 1 ;;
pass) put $dropping 0 ;;
hold) put $holding 1 ;;
release) put $holding 0 ;;
delay)
	case ${3-} in
	'' | *[!0-9]* | 0?* | ??????????*) fail "the delay is '${3-}', but must be a number of microseconds, of at most nine digits" ;;
	esac
	put $delay $(($3 & 255)) $(($3 >> 8 & 255)) $(($3 >> 16 & 255)) $(($3 >> 24))
	;;
exhaust) put $exhausted 1 ;;
fatal)
	only_mlx5
	# Otherwise the driver would remove the device at once, and add it again.
	"$devlink" health set "pci/$slot" reporter fw_fatal auto_recover false
	put $broken 1
	;;
remove)
	[ -e "$pci/driver" ] || fail "$device is removed already"
	: >"/.guest/removed-$device"
	if [ "$driver" = efa ]; then
		# The efa driver cannot take a device from a program, so ib_uverbs_remove_one waits for each to close it.
		set -- "$pci"/infiniband_verbs/*
		(echo "$slot" >"$pci/driver/unbind") >/dev/null 2>&1 &
		await "the removal" [ ! -e "$1" ]
	else
		put $leaving 1
		echo "$slot" >"$pci/driver/unbind"
		put $leaving 0
	fi
	;;
restore)
	put $down 0 0 0 0
	put $delay 0 0 0 0
	if [ "$(get $broken 1)" -ne 0 ]; then
		: >"/.guest/removed-$device"
		[ ! -e "$pci/driver" ] || echo "$slot" >"$pci/driver/unbind"
		put $broken 0
	fi
	if [ -e "/.guest/removed-$device" ]; then
		await "programs to close the device" [ ! -e "$pci/driver" ]
		$bb rm "/.guest/removed-$device"
		echo "$slot" >"/sys/bus/pci/drivers/$driver/bind"
		# It took the lowest free names, which are another's if that one is still removed.
		set -- "$pci"/infiniband/* "$pci"/net/*
		[ "${1##*/}" = "$device" ] || "$rdma" dev set "${1##*/}" name "$device"
		[ -z "$link" ] || [ "${2##*/}" = "$link" ] || "$ip" link set "${2##*/}" name "$link"
	fi
	configure
	;;
configure) configure ;;
commands) echo $(($(get $commands 4))) ;;
blueflames) echo $(($(get $blueflames 4))) ;;
*) fail "there is no action named $2" ;;
esac

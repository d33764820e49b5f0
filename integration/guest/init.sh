#!/busybox sh
# The guest's first process. It lays a throw-away layer over the host's files,
# sets up the RDMA devices, and runs the job that the host left in the share
# named "job". If a step fails, init ends and the kernel stops.
set -e

if [ "${1-}" != job ]; then
	/busybox mkdir -p /bin /proc /host /layer /new
	/busybox mount -t proc proc /proc
	/busybox --install -s /bin
	for module in /modules/*.ko; do
		case $module in
		*-dummy.ko) insmod "$module" numdummies=0 ;;
		# The default profile makes thousands of keys in advance.
		*-mlx5_core.ko) insmod "$module" prof_sel=0 ;;
		# An optional dependency may want a CPU feature that is missing.
		*) insmod "$module" || true ;;
		esac
	done

	nine=trans=virtio,version=9p2000.L,msize=512000
	mount -t 9p -o $nine,ro,cache=loose host /host
	mount -t tmpfs layer /layer
	mkdir -m 755 /layer/upper /layer/work
	mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new
	cd /new
	mkdir -p scratch out .guest/job
	mount -t sysfs sys sys
	mount -t cgroup2 cgroup sys/fs/cgroup
	mount -t devtmpfs dev dev
	mount -t tmpfs scratch scratch
	mount -t 9p -o $nine job .guest/job
	mount -t 9p -o $nine out out
	mount -o move /proc proc
	cp /init /busybox .guest
	exec switch_root . /.guest/busybox sh /.guest/init job
fi

bb=/.guest/busybox
cd /.guest
. job/settings # sets release, modules, int3fix, madfix, siw, efa, node, linked, ip and rdma

$bb mkdir -m 1777 /dev/shm
$bb ln -s /proc/self/fd /dev/fd
$bb ln -s fd/0 /dev/stdin
$bb ln -s fd/1 /dev/stdout
$bb ln -s fd/2 /dev/stderr
if [ -n "$modules" ]; then
	$bb mkdir -p "/lib/modules/$release"
	$bb mount -o bind "$modules" "/lib/modules/$release"
fi

if [ -s job/adapters ]; then
	$bb cp job/settings job/adapters .
	$bb chmod 644 settings adapters
	$bb cp job/rdmaadapter /usr/sbin
	$bb chmod 755 /usr/sbin/rdmaadapter
	[ -z "$efa" ] || /sbin/insmod "$efa"
	# Interfaces on one subnet of one host can then reach each other over their links.
	for setting in accept_local arp_ignore; do
		echo 1 >/proc/sys/net/ipv4/conf/all/$setting
	done
	for setting in /proc/sys/net/ipv6/conf/*/accept_dad; do
		echo 0 >"$setting"
	done
	"$ip" link set lo up
	while read -r device _; do
		/usr/sbin/rdmaadapter "$device" configure
	done <adapters
else
	interface="link add rdma0 mtu 9000 up type dummy"
	if $linked; then
		# With napi_tx, a packet that is in the ring when the interface goes down keeps hold of its
		# QP, and Soft-RoCE waits 50 s to destroy that.
		[ -e /sys/class/net/eth0 ] || /sbin/modprobe virtio_net napi_tx=0
		interface="link set eth0 name rdma0 mtu 9000 up"
	fi
	"$ip" -b - <<-END
		link set lo up
		$interface
		addr add 192.0.2.$node/24 dev rdma0
		addr add 2001:db8::$node/64 dev rdma0 nodad
	END
	[ -z "$madfix" ] || $bb insmod "$madfix"
	"$rdma" link add rxe0 type rxe netdev rdma0
fi
$bb chmod 666 /dev/infiniband/uverbs* /dev/infiniband/rdma_cm # as udev would
ulimit -l unlimited

# The other CPUs start only now, for the reason that int3fix.c gives.
if [ -n "$int3fix" ]; then
	handler=$($bb grep -m1 ' kprobe_int3_handler$' /proc/kallsyms) || handler=0
	$bb insmod "$int3fix" "kprobes=0x${handler%% *}"
fi
for cpu in /sys/devices/system/cpu/cpu[1-9]*/online; do
	[ ! -e "$cpu" ] || echo 1 >"$cpu"
done

# siw starts a thread on each CPU that is online.
if [ -n "$siw" ]; then
	/sbin/modprobe -a libcrc32c iw_cm
	/sbin/insmod "$siw"
	"$ip" -b - <<END
link add iwarp0 mtu 9000 up type dummy
addr add 198.18.0.1/24 dev iwarp0
addr add 2001:db8:18::1/64 dev iwarp0 nodad
END
	"$rdma" link add siw0 type siw netdev iwarp0
	$bb chmod 666 /dev/infiniband/uverbs*
fi

# The host answers once the other guest has booted too.
if $linked; then
	: >job/booted
	until [ -e job/start ]; do $bb sleep 0.1; done
fi

# The job writes to pipes, because opening /dev/stdout would truncate a file.
# Its cgroup ends whatever it leaves running, which would hold them open.
$bb mkfifo -m 666 stdout stderr
$bb cat stdout >>job/stdout &
$bb cat stderr >>job/stderr &
$bb mkdir /sys/fs/cgroup/job
status=0
(
	echo 0 >/sys/fs/cgroup/job/cgroup.procs
	exec $bb sh job/command
) </dev/null >stdout 2>stderr || status=$?
echo 1 >/sys/fs/cgroup/job/cgroup.kill
wait
echo $status >job/status
$bb reboot -f

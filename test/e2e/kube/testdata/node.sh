# Runs containerd and a kubelet, in mount and PID namespaces of their own, so
# that nothing of this machine changes. Arguments: the directory with their
# configuration and the node's disk, then the kubelet's command line.
set -eu
umask 022 # or containers that are not root cannot enter their mount points
dir=$1
shift
[ $$ = 1 ] || { echo "run this under unshare -m -p -f" >&2; exit 1; }

for scratch in /run /var/log; do
	mount -t tmpfs tmpfs $scratch
done
mkdir -p "$dir/disk"
mount --bind "$dir/disk" /var/lib
for tree in /proc/sys/vm /proc/sys/kernel; do
	mount --bind $tree $tree
done
for tree in /proc/sys/vm /proc/sys/kernel $(awk '$5 ~ "^/sys/fs/cgroup" { print $5 }' /proc/self/mountinfo); do
	mount -o remount,bind,ro "$tree"
done
# The kubelet insists on these values, and finds them in plain files.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
	file=$(mktemp -p /run)
	echo "${setting#*=}" >"$file"
	mount --bind "$file" "/proc/sys/${setting%=*}"
done

. "$dir/daemons" # the node's own programs
containerd --config "$dir/containerd.toml" >"$dir/containerd.log" 2>&1 &
until ctr version >/dev/null 2>&1; do sleep 0.1; done
for image in "$dir"/../*.tar; do
	ctr -n k8s.io images import --snapshotter native "$image"
done
"$@" &
wait

#!/bin/sh
# Runs a command where Docker, Podman, ufw and firewalld cannot change this machine: in
# mount, PID, IPC and UTS namespaces of its own, with private /etc, /run, /opt and
# /var, and with cgroups, /sys and the machine's sysctls read-only. Everything
# in there ends with the command. The caller provides the network namespace:
#
#   unshare --net test/e2e/docker/confine.sh bash
set -eu
if [ "$1" != --inside ]; then
  if [ /proc/self/ns/net -ef /proc/1/ns/net ] || [ "$(ip -o route show default)" ]; then
    echo "confine.sh: this network namespace is the machine's, or has a default route; start it under unshare --net" >&2
    exit 1
  fi
  exec unshare --mount --propagation private --pid --ipc --uts --fork --kill-child --mount-proc "$0" --inside "$@"
fi
shift

for dir in /run /opt /var/lib /var/log /var/cache /lib/modules; do
  [ ! -d $dir ] || mount -t tmpfs -o mode=755 tmpfs $dir
done
mount -t tmpfs tmpfs /dev/shm
mkdir -p /run/lock /run/dbus /run/etc/changes /run/etc/work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/changes,workdir=/run/etc/work overlay /etc
for dir in /proc/sys/kernel /proc/sys/vm /proc/sys/fs; do
  mount --bind -o ro $dir $dir
done
for dir in $(findmnt --submounts --list --noheadings --output TARGET /sys); do
  mount -o remount,bind,ro "$dir"
done
hostname shop
echo '127.0.0.1 localhost shop' >/etc/hosts
: >/etc/resolv.conf
ip link set lo up
echo confined >&2
# Docker's init reaps what the containers leave behind.
exec docker-init -- "$@"

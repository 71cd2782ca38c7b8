#!/bin/sh
# Process 1 of a Machine. Makes a root in memory on the empty folder "$1/root", with the tree
# "$1/files" laid over this host's /usr, and becomes systemd there.
set -eu
given=$1
mount -t tmpfs -o mode=755 root "$given/root"
cd "$given/root"

mkdir usr proc sys dev run home var var/tmp tmp old
chmod 1777 tmp var/tmp
ln -s ../run var/run
for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
mount -t overlay -o "lowerdir=$given/files/usr:/usr" usr usr
cp -R "$given/files/etc" etc
cp -R /etc/alternatives /etc/ld.so.* /etc/login.defs etc
# The folders that the Machine lends, each at its own path.
while IFS=' ' read -r number path; do
  mkdir -p ".$path"
  mount --bind "$given/lent/$number" ".$path"
done <"$given/lent/list"

mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 dev dev
for name in null zero full random urandom tty; do
  touch "dev/$name"
  mount --bind "/dev/$name" "dev/$name"
done
mkdir dev/pts dev/shm
mount -t devpts -o ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx

pivot_root . old
umount --lazy /old
rmdir /old
mount --make-rshared /
exec env -i container=stoker-test /lib/systemd/systemd --unit=machine.target

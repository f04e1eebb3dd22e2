# The container runtime of kubernetes.py. It runs in new namespaces, and becomes the pod's command, as process 1
# and not as root. Usage: ROOT HOSTNAME GROUP [SOURCE:TARGET]... -- [NAME=VALUE]... COMMAND...
set -eu
root=$1 group=$3
echo "$2" >/proc/sys/kernel/hostname
shift 3
while [ "$1" != -- ]; do
    source=${1%:*} target=$root${1##*:}
    if [ -d "$source" ]; then mkdir -p "$target"; else install -D /dev/null "$target"; fi
    mount --bind "$source" "$target"
    shift
done
shift
mkdir -m 1777 "$root/tmp" "$root/proc"
mount -t proc proc "$root/proc"
# A change of user clears the signal with which `unshare` takes its child along.
exec chroot --userspec=2000:2000 --groups="$group" "$root" \
    setpriv --pdeathsig KILL env --ignore-environment --chdir=/app "$@"

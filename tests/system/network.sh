# Sourced in place of common.sh. It starts the test again in a network that reaches nothing outside itself.
# There, the namespace hostN has the address 10.77.0.N, for N from 1 to 4, and every command has a token.
# The test may set `time_limit` first, in seconds.
if [[ ${1-} != --inside ]]; then
    exec timeout "${time_limit:-180}" unshare --net --mount "$BASH" "$0" --inside
fi
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
mkdir -p /run/netns
mount -t tmpfs none /run/netns
ip link add switch type bridge
ip link set switch up
for host in 1 2 3 4; do
    ip netns add "host$host"
    ip link add "port$host" type veth peer name eth0 netns "host$host"
    ip link set "port$host" master switch up
    ip -n "host$host" address add "10.77.0.$host/24" dev eth0
    ip -n "host$host" link set eth0 up
    ip -n "host$host" link set lo up
done
cd "$scratch"
"$coordinator" token >token
export COORDINATOR_TOKEN_FILE=$scratch/token

now() { date +%s%3N; }
# Each takes a host's number. Packets are dropped without a word, as by a dead switch.
cut_off() { ip link set "port$1" nomaster; }
heal() { ip link set "port$1" master switch; }

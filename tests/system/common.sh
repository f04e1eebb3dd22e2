# Sourced by the system tests. They need `cargo build --bins --examples` first, and most need root.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
built=${CARGO_TARGET_DIR:-$root/target}/debug
coordinator=$built/coordinator
bootstrap=$built/examples/bootstrap
scratch=$(mktemp -d)
trap 'kill -KILL $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT

fail() {
    echo "FAILED: $*" >&2
    tail -n 20 "$scratch"/*.log >&2 || true
    exit 1
}

# Waits up to 30 s for a line in a file.
await_line() {
    for _ in {1..1500}; do
        grep -qs -- "$1" "$2" && return
        sleep 0.02
    done
    fail "no '$1' in $2"
}

# Checks that a log holds one whole run of `bootstrap` with $2 tasks.
check_ring() {
    local ranks ids
    ranks=$(grep -o "rank [0-9]* of $2:" "$1" | sort -u | wc -l) || true
    ids=$(grep -o 'id \[[^]]*\]' "$1" | sort -u | wc -l) || true
    ((ranks == $2 && ids == 1)) && grep -q "rank 0 of $2: .* $2 hops" "$1" || fail "$1 holds no ring of $2"
}

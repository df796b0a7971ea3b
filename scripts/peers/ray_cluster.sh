#!/usr/bin/env bash
# ray_cluster.sh PYTHON CORES GRID: time ray_sweep.py on a private Ray head, into ./seconds.
# Everything runs in new network and process namespaces: no route leads out, and nothing outlives it.
set -euo pipefail

if [[ $1 != --inside ]]; then
    as_root=()
    ((EUID == 0)) || as_root=(--map-root-user)
    exec unshare "${as_root[@]}" -n --pid --fork --mount-proc --kill-child bash "$0" --inside "$@"
fi
python=$2 cores=$3 grid=$4
[[ $$ == 1 && -z $(ip route) ]] || { echo "not in a namespace of its own" >&2; exit 1; }
ip link set lo up
ip address add 10.99.0.1/32 dev lo

scratch=$(mktemp -d /tmp/ray.XXXXXX) # short, as the paths of Ray's sockets must be
trap 'rm -rf "$scratch"' EXIT
export HOME=$scratch RAY_TMPDIR=$scratch RAY_USAGE_STATS_ENABLED=0 BENCH_RAY_ADDRESS=10.99.0.1:7379
# Without this file a Ray head asks cloud metadata addresses where it is.
echo 'provider: {type: local}' >"$HOME/ray_bootstrap_config.yaml"
unset RAY_ADDRESS RAY_AUTH_TOKEN RAY_AUTH_TOKEN_PATH
PYTHONPATH=$(dirname "$(realpath "$0")")
export PYTHONPATH RAY_AUTH_MODE=token

ray() { "$python" -m ray.scripts.scripts "$@"; }
ray get-auth-token --generate >/dev/null # this cluster's own, in the scratch HOME
ray start --head --node-ip-address=10.99.0.1 --port=7379 --include-dashboard=false \
    --num-cpus="$cores" --object-store-memory=200000000 --temp-dir="$scratch/ray" \
    --disable-usage-stats

TIMEFORMAT=%R
{ time "$python" "$PYTHONPATH/ray_sweep.py" "$grid" 2>&1; } 2>seconds

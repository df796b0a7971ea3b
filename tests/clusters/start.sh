#!/usr/bin/env bash
# Start a Ray head and a one-node Slurm, run the given command, and stop them by process id.
# It needs root, and makes itself a network namespace with no route out.
set -euo pipefail

if [[ "${1:-}" != --inside ]]; then
    exec unshare --net "$0" --inside "$@"
fi
shift
if [[ -n "$(ip route)" ]]; then
    echo "$0: this network namespace has routes" >&2
    exit 1
fi
ip link set lo up
ip address add 10.99.0.1/32 dev lo # Ray's head
ip address add 10.99.0.2/32 dev lo # its worker, which tests start and kill

PATH="$(cd "$(dirname "$0")/../.." && pwd)/.venv/bin:$PATH:/usr/sbin"
scratch=$(mktemp -d /tmp/dlk-c.XXXXXX) # short, as sockets live here
chmod 755 "$scratch"
mkdir "$scratch"/{home,state,spool}
servers=()

stop() {
    if [[ -e "$scratch/slurm.conf" ]]; then
        timeout 20 scancel --partition=debug || true
        for _ in {1..40}; do
            [[ -n "$(timeout 5 squeue --noheader)" ]] || break
            sleep 0.5
        done
    fi
    # unshare ignores SIGTERM; killing it ends every process of its namespace.
    disown -a
    kill -KILL "${servers[@]}" || true
    sleep 1
    rm -rf "$scratch"
}
trap stop EXIT

serve() {
    "$@" >>"$scratch/servers.log" 2>&1 &
    servers+=($!)
}

await() {
    for _ in {1..120}; do
        "$@" >/dev/null 2>&1 && return
        for pid in "${servers[@]}"; do kill -0 "$pid" || break 2; done
        sleep 0.5
    done
    tail -n 30 "$scratch/servers.log" >&2
    exit 1
}

# Without this file a Ray head asks cloud metadata addresses where it is.
export HOME="$scratch/home" RAY_USAGE_STATS_ENABLED=0 OMP_NUM_THREADS=1 PYTHONUNBUFFERED=1
echo 'provider: {type: local}' >"$HOME/ray_bootstrap_config.yaml"
unset RAY_ADDRESS RAY_AUTH_TOKEN RAY_AUTH_TOKEN_PATH
export RAY_TMPDIR="$scratch" RAY_AUTH_MODE=token
ray get-auth-token --generate >/dev/null # this cluster's own, in the scratch HOME
# The GPU exists only in Ray's books. A dead node is noticed sooner than by default.
serve unshare --pid --fork --mount-proc --kill-child \
    ray start --head --block --node-ip-address=10.99.0.1 --port=7379 --include-dashboard=false \
    --num-cpus=2 --num-gpus=1 --object-store-memory=100000000 --temp-dir="$scratch/ray" \
    --plasma-directory="$scratch" --disable-usage-stats \
    --system-config='{"health_check_initial_delay_ms": 1000, "health_check_period_ms": 1000}'

host=$(hostname -s)
export SLURM_CONF="$scratch/slurm.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=dlk
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$scratch/sock
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/ctld.pid
SlurmdPidFile=$scratch/d.pid
SlurmctldLogFile=$scratch/ctld.log
SlurmdLogFile=$scratch/d.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MaxArraySize=4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=debug Nodes=ALL Default=YES State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
CONF
mungekey -c -k "$scratch/key"
serve munged --foreground --key-file="$scratch/key" --socket="$scratch/sock" \
    --pid-file="$scratch/munge.pid" --log-file="$scratch/munge.log" --seed-file="$scratch/seed"
await test -S "$scratch/sock"
serve unshare --pid --fork --mount-proc --kill-child slurmctld -D
serve unshare --pid --fork --mount-proc --kill-child slurmd -D # and its jobs with it
await sh -c 'sinfo --noheader --format=%T | grep -qx idle'
await grep -q "Ray runtime started" "$scratch/servers.log"

DLK_TEST_RAY=10.99.0.1:7379 DLK_TEST_SLURM="$SLURM_CONF" "$@"

#!/bin/bash
# Capture packets and run iotctl detect. install.sh installs this script in /opt/iotctl.
#
#   prepare   As root: bring the interface up, and turn off GRO and LRO.
#   live      Record the ring and alert from a pipe, until SIGTERM. iotctl.service runs this.
#   record    Only record the ring, until SIGTERM.
#   start     As root: run `record` in the background unless it is running. cron runs this.
#   stop      Stop `record` or `live`, and wait for it.
#   detect    Alert on the ring's new packets, unless `live` is running. cron runs this.
#             Further arguments are passed to iotctl detect.
set -euo pipefail
umask 022

script=$(realpath "$0")
root=${IOTCTL_NODE_ROOT:-} # a prefix for every path, which tests set
configuration=$root/etc/iotctl
spool=$root/var/spool/captures
state=$root/var/lib/iotctl
logs=$root/var/log/iotctl
# shellcheck source=examples/fog-node/node.conf
. "$configuration/node.conf"
cd /

model=builtin
if [[ -e $configuration/model.onnx ]]; then model=$configuration/model.onnx; fi
detect=(iotctl detect "$model" --allow "$configuration/allow.csv" --format eve
    --output "$logs/eve.json" --metrics "$logs/iotctl.prom")
capture=(tcpdump -i "$INTERFACE" -n -U -s "$SNAP_LENGTH" -B 16384)
as_service_user=(setpriv --reuid iotctl --regid iotctl --clear-groups --no-new-privs)
ring_file_mb=10
capture_pids=()

prepare_interface() {
    ip link set dev "$INTERFACE" up
    # These offloads merge packets before tcpdump sees them, which changes the flows' features.
    for offload in gro lro; do
        ethtool -K "$INTERFACE" "$offload" off || echo "cannot turn off $offload on $INTERFACE" >&2
    done
}

# A restarted tcpdump -W truncates its first file, so each start has a ring with a new name.
start_recording() {
    exec 9>>"$state/record.lock"
    flock --nonblock 9 || return 1
    echo $$ >"$state/record.lock"
    ring_name=ring-$(date -u +%Y%m%dT%H%M%SZ)-$$.pcap
    trap 'exit 0' TERM INT
    trap stop_captures EXIT
    (umask 077 && exec "${capture[@]}" -C $ring_file_mb -W "$RING_FILES" \
        -w "$spool/$ring_name" "$FILTER") &
    capture_pids+=($!)
}

# Delete the oldest files of earlier rings, as far as the spool exceeds the size of one ring.
prune_spool() (
    cd "$spool"
    find . -maxdepth 1 -name 'ring*.pcap*' -printf '%T@ %k %f\n' | sort -rn |
        awk -v max_kib=$((RING_FILES * ring_file_mb * 1000000 / 1024)) -v current="$ring_name" \
            '(total_kib += $2) > max_kib && index($3, current) != 1 { print $3 }' |
        xargs --no-run-if-empty rm -f --
)

# Prune the spool once a minute, and fail as soon as one of the processes PID... has exited.
supervise_processes() {
    while true; do
        for pid in "$@"; do
            if ! kill -0 "$pid" 2>/dev/null; then
                echo "the sensor on $INTERFACE stops, because tcpdump or iotctl has exited" >&2
                exit 1
            fi
        done
        prune_spool
        sleep 60 8>&- 9>&- &
        timer_pid=$!
        wait -n || true
        kill "$timer_pid" 2>/dev/null || true
    done
}

# When its tcpdump exits, a live detect reads the rest of the pipe and reports its open flows.
stop_captures() {
    kill "${capture_pids[@]}" ${timer_pid:+"$timer_pid"} 2>/dev/null || true
    wait
}

run_live() {
    if ! start_recording; then
        echo "another sensor is recording; remove /etc/cron.d/iotctl and run $script stop" >&2
        exit 1
    fi
    exec 8>>"$state/detect.lock"
    flock 8
    # The pipe has its own tcpdump, so the ring stays complete if detect cannot keep up.
    exec 3< <(exec "${capture[@]}" -w - "$FILTER")
    capture_pids+=($!)
    setpriv --inh-caps=-all --ambient-caps=-all "${detect[@]}" <&3 &
    exec 3<&-
    supervise_processes "${capture_pids[@]}" $!
}

case ${1:-} in
prepare) prepare_interface ;;
live) run_live ;;
record)
    start_recording || exit 0
    supervise_processes "${capture_pids[@]}"
    ;;
start)
    "${as_service_user[@]}" flock --nonblock "$state/record.lock" true || exit 0
    prepare_interface
    setsid --fork "${as_service_user[@]}" --bounding-set=-all,+net_raw \
        --inh-caps=-all,+net_raw --ambient-caps=+net_raw "$script" record </dev/null
    ;;
stop)
    flock --nonblock "$state/record.lock" true || kill "$(<"$state/record.lock")"
    flock --timeout 90 "$state/record.lock" true
    ;;
detect)
    exec flock --nonblock --conflict-exit-code 0 "$state/detect.lock" \
        "${detect[@]}" "$spool" --state "$state" "${@:2}"
    ;;
*)
    echo "usage: $0 prepare|live|record|start|stop|detect" >&2
    exit 2
    ;;
esac

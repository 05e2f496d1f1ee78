#!/bin/bash
# Train a detector on a site's captures and on simulated attacks, and replace MODEL only if the new
# model meets both requirements. The replacement is atomic, so detect may be running.
set -euo pipefail
umask 022

usage="usage: [SITES=N] $0 CAPTURES [MODEL]

  CAPTURES  A capture or a directory of benign traffic. If the directory has a rules.csv, the
            model learns the attacks that it labels in the captures, and nothing is simulated.
  MODEL     The file to replace. Default: the node's model, /etc/iotctl/model.onnx.
  SITES     The number of simulated sites to add."
if (($# < 1 || $# > 2)) || [[ $1 == -* ]]; then echo "$usage" >&2 && exit 2; fi
captures=$1 node_model=/etc/iotctl/model.onnx
model=${2:-$node_model}
report=${model%.*}-latest.html
[[ -e $captures ]] || { echo "retrain.sh: $captures does not exist" >&2 && exit 1; }
[[ -w $(dirname "$model") ]] || { echo "retrain.sh: cannot write $model" >&2 && exit 1; }

TMPDIR=$(mktemp -d "${TMPDIR:-/var/tmp}/iotctl-retrain.XXXXXX")
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

# A node has only the packages of detect. The copy of this script on a node gets the others for the
# length of the run, so that the node stays small.
node_environment=$(dirname "$(realpath "$0")")/venv
if [[ -d $node_environment ]]; then
    echo "retrain.sh: installing torch and the other training packages in $TMPDIR" >&2
    "$node_environment/bin/python" -m venv "$TMPDIR/venv"
    "$TMPDIR/venv/bin/pip" install --quiet --no-cache-dir --no-compile \
        --disable-pip-version-check "$node_environment"/iotctl-*.whl
    PATH=$TMPDIR/venv/bin:$PATH
fi

# Each stage writes a file, so that only one of them is in memory at a time.
flows=$TMPDIR/flows.parquet
if [[ -f $captures/rules.csv ]]; then
    iotctl extract -q "$captures" | iotctl label -q --rules "$captures/rules.csv" -o "$flows"
else
    # Not quiet: it warns if the built-in model finds attacks in the captures.
    iotctl simulate ${SITES:+--sites "$SITES"} "$captures" -o "$flows"
fi
iotctl train -q "$flows" -o "$TMPDIR/scored.parquet"
# The requirements are per flow. An incident has many flows, and is reported even if some are missed.
iotctl evaluate -q "$TMPDIR/scored.parquet" -o "$TMPDIR/accepted.parquet" --report "$report" \
    --require 'attack_recall>=0.9' --require 'false_alarm_rate<=0.01'
if [[ $(realpath "$model") == "$node_model" ]]; then
    # detect refuses an allow rule for a class that the model does not have.
    iotctl export -q "$TMPDIR/accepted.parquet" -o "$TMPDIR/model.onnx"
    iotctl detect -q "$TMPDIR/model.onnx" "$flows" --allow /etc/iotctl/allow.csv -o /dev/null
    install -m 644 "$TMPDIR/model.onnx" "$model.new" && sync "$model.new"
    mv "$model.new" "$model"
    # cron loads the model on every run, but the live sensor only when it starts.
    if [[ -e /etc/systemd/system/iotctl.service ]]; then systemctl try-restart iotctl.service; fi
else
    iotctl export -q "$TMPDIR/accepted.parquet" -o "$model"
fi
echo "retrain.sh: replaced $model; its scores are in $report" >&2

#!/bin/bash
# Install, upgrade or remove a fog node on Debian or Raspberry Pi OS. See docs/fog-node.md.
set -euo pipefail
umask 022
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH

usage="usage: sudo [PYTHON=/path/to/python] $0 INTERFACE [--model FILE] [--live | --cron]
       sudo $0 --uninstall [--purge]

  --model FILE  Use this ONNX file, or builtin. Default: the installed model, or else builtin.
  --live        Alert within seconds, from a systemd service. The default if systemd is running.
  --cron        Alert once a minute, from cron.
  --uninstall   Remove the program. --purge also removes alerts, captures, settings and the user."

examples=$(dirname "$(realpath "$0")")
source_directory=$(realpath "$examples/../..")
prefix=/opt/iotctl
configuration=/etc/iotctl
state=/var/lib/iotctl
logs=/var/log/iotctl
spool=/var/spool/captures
unit=/etc/systemd/system/iotctl.service
crontab=/etc/cron.d/iotctl
metrics_link=/var/lib/prometheus/node-exporter/iotctl.prom

log_step() { echo "install.sh: $*" >&2; }
fail() { log_step "$@" && exit 1; }
fail_with_usage() { echo "$usage" >&2 && exit 2; }
is_systemd_running() { [[ -d /run/systemd/system ]]; }

# Run COMMAND... as the service's user, with the environment that cron would give it.
run_as_service_user() {
    setpriv --reuid iotctl --regid iotctl --clear-groups \
        env --ignore-environment --chdir=/ HOME=$state PATH=/usr/local/bin:/usr/bin:/bin "$@"
}

parse_arguments() {
    interface='' model='' mode='' is_uninstall=false is_purge=false
    while (($#)); do
        case $1 in
        --model)
            [[ ${2:-} ]] || fail_with_usage
            model=$2 && shift
            ;;
        --live | --cron) mode=${1#--} ;;
        --uninstall) is_uninstall=true ;;
        --purge) is_purge=true ;;
        -h | --help) echo "$usage" && exit ;;
        -*) fail_with_usage ;;
        *)
            [[ -z $interface ]] || fail_with_usage
            interface=$1
            ;;
        esac
        shift
    done
    if $is_uninstall; then
        [[ -z $interface$model$mode ]] || fail_with_usage
    elif $is_purge || [[ -z $interface ]]; then
        fail_with_usage
    fi
}

check_installation_options() {
    [[ -f $source_directory/pyproject.toml ]] || fail "run the install.sh of a clone of iotctl"
    local interfaces
    interfaces=$(awk -F '[ :]+' 'NR > 2 { print $1 ? $1 : $2 }' /proc/net/dev)
    grep -qxF -- "$interface" <<<"$interfaces" ||
        fail "there is no interface '$interface'; use one of: ${interfaces//$'\n'/ }"
    [[ $(getconf LONG_BIT) == 64 ]] || fail "iotctl needs a 64-bit system"
    [[ -z $model || $model == builtin || -f $model ]] || fail "--model $model is not a file"
    [[ ! -e /etc/systemd/system/iotctl-capture.service ]] ||
        fail "iotctl-capture.service would record every packet a second time; disable and remove it"
    if [[ -z $mode ]]; then
        if [[ -e $unit ]] || { [[ ! -e $crontab ]] && is_systemd_running; }; then
            mode=live
        else
            mode=cron
        fi
    fi
}

# Install those of the Debian packages PACKAGE... that are missing.
install_packages() {
    local package missing=()
    for package in "$@"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>&1) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    log_step "installing ${missing[*]}"
    apt-get update -qq || log_step "apt-get update failed; using the existing package lists"
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" \
        >/dev/null
}

create_user_and_directories() {
    id iotctl &>/dev/null ||
        useradd --system --user-group --home-dir $state --shell /usr/sbin/nologin iotctl
    install -d $prefix $configuration
    install -d -o iotctl -g iotctl -m 700 $state $spool
    # Members of adm may read the alerts, like the other logs. Everyone may read the metrics.
    install -d -o iotctl -g adm -m 2755 $logs
    run_as_service_user sh -c "umask 027 && : >>$logs/eve.json"
}

# Set `python` to the interpreter in PYTHON, or else to one that uv downloads.
select_python() {
    local version
    version=$(<"$source_directory/.python-version")
    python=${PYTHON:-$prefix/python/bin/python$version}
    if [[ -z ${PYTHON:-} && ! -x $python ]]; then download_python "$version"; fi
    "$python" -c "import sys; sys.exit(sys.version_info[:2] != (${version/./, }))" ||
        fail "PYTHON=$python is not Python $version; unset PYTHON to download that version"
    # Resolve symbolic links and virtual environments, which may be in a home directory.
    python=$(realpath "$("$python" -c 'import sys; print(sys._base_executable)')")
    run_as_service_user "$python" -c 'import sqlite3, compression.zstd' ||
        fail "the user iotctl cannot run $python with sqlite3 and zstd, as happens in a home" \
            "directory; name another in PYTHON, or unset PYTHON to download one"
}

download_python() {
    install_packages python3-venv
    log_step "downloading Python $1 with uv"
    python3 -m venv "$TMPDIR/uv"
    "$TMPDIR/uv/bin/pip" install --quiet uv
    "$TMPDIR/uv/bin/uv" python install --no-cache --no-bin --install-dir "$TMPDIR/python" "$1"
    rm -rf $prefix/python
    mv "$TMPDIR/python/cpython-$1".* $prefix/python
}

# Build a new virtual environment. The running node is not affected if this fails.
create_environment() {
    log_step "installing iotctl and the packages that detect needs"
    environment=$(mktemp -d $prefix/venv-XXXXXX)
    chmod 755 "$environment"
    "$python" -m venv "$environment"
    local pip=("$environment/bin/pip" --quiet)
    "${pip[@]}" install --no-compile --only-binary :all: \
        --group "$source_directory/pyproject.toml:node"
    if [[ $(uname -m) == x86_64 ]] && ! grep -qw avx2 /proc/cpuinfo; then
        # The default build of polars needs AVX2.
        local polars_version
        polars_version=$("$environment/bin/pip" show polars | sed -n 's/^Version: //p')
        "${pip[@]}" uninstall --yes polars-runtime-32
        "${pip[@]}" install --no-deps "polars-runtime-compat==$polars_version"
    fi
    # retrain.sh installs the same wheel with all of its dependencies.
    "${pip[@]}" wheel --no-deps --wheel-dir "$environment" "$source_directory"
    "${pip[@]}" install --no-deps "$environment"/iotctl-*.whl
    # The test suites of numpy and numba take over 30 MB.
    find "$environment"/lib/*/site-packages/num{ba,py} -name tests -prune -exec rm -r {} +
    # The service's user cannot write bytecode, and would compile the modules on every run.
    "$environment/bin/python" -m compileall -qq -j 0 "$environment/lib" || true
}

# Run the new environment's detect on the demo capture, with the model and the allow rules.
run_self_test() {
    run_as_service_user "$environment/bin/iotctl" detect "$1" --allow $configuration/allow.csv \
        --format eve <"$source_directory/examples/demo/detect.pcap.zst" >/dev/null 2>"$TMPDIR/errors"
}

# Test the model as the service's user, which also compiles the flow meter into that user's cache.
verify_model() {
    log_step "compiling the flow meter and testing detect; a Raspberry Pi needs some minutes"
    local candidate=builtin
    if [[ $model && $model != builtin ]]; then
        install -m 644 -- "$model" "$environment/model.onnx"
        candidate=$environment/model.onnx
    elif [[ -z $model && -e $configuration/model.onnx ]]; then
        candidate=$configuration/model.onnx
    fi
    run_self_test "$candidate" && return
    if grep -q 'needs onnxruntime' "$TMPDIR/errors"; then
        log_step "installing onnxruntime, which this model needs"
        "$environment/bin/pip" install --quiet onnxruntime 2>/dev/null
        run_self_test "$candidate" && return
    elif grep -q 'needs torch' "$TMPDIR/errors"; then
        fail "$model needs torch, which a node does not have; use iotctl export -o model.onnx"
    fi
    cat "$TMPDIR/errors" >&2
    fail "detect failed its test, so the node was not changed"
}

# Stop the sensor, which is replaced by one in the mode $1.
stop_sensor() {
    [[ -x $prefix/sensor.sh ]] || return 0
    if [[ -e $unit ]]; then
        if is_systemd_running; then systemctl stop iotctl.service; fi
        run_as_service_user $prefix/sensor.sh stop
        # The live sensor has reported the ring's packets, so cron must not report them again.
        [[ $1 != cron ]] || run_as_service_user $prefix/sensor.sh detect --flush -o /dev/null || true
        systemctl --quiet disable iotctl.service
        rm $unit
        if is_systemd_running; then systemctl daemon-reload; fi
    elif [[ -e $crontab ]]; then
        rm $crontab
        run_as_service_user $prefix/sensor.sh stop
        run_as_service_user flock $state/detect.lock true # waits for a run that has started
        [[ $1 == cron ]] || run_as_service_user $prefix/sensor.sh detect --flush || true
    fi
}

install_files() {
    ln -sfnT "$environment" $prefix/venv
    ln -sfnT $prefix/venv/bin/iotctl /usr/local/bin/iotctl
    find $prefix -maxdepth 1 -name 'venv-*' ! -path "$environment" -exec rm -rf {} +
    install -t $prefix "$examples"/{install,retrain,sensor}.sh
    install -m 644 -t $prefix "$examples/prometheus-rules.yml"
    install -D -m 644 "$examples/logrotate" /etc/logrotate.d/iotctl
    # A link keeps the service's user from writing to node_exporter's directory.
    mkdir -p "$(dirname $metrics_link)"
    ln -sfnT $logs/iotctl.prom $metrics_link
    if [[ $model == builtin ]]; then
        rm -f $configuration/model.onnx
    elif [[ $model ]]; then
        mv "$environment/model.onnx" $configuration/model.onnx
        if grep -qa cicflowmeter-v4 $configuration/model.onnx; then set_option SNAP_LENGTH 0; fi
    fi
    set_option INTERFACE "$interface"
}

# Set the option $1 to $2 in node.conf.
set_option() {
    sed -i "/^$1=/c$1=$(printf %q "$2")" $configuration/node.conf
}

# Record which offloads of the interface are on, before the sensor turns them off.
save_offloads() {
    ethtool -k "$interface" | awk -v interface="$interface" '
        /^generic-receive-offload: on/ { print interface, "gro" }
        /^large-receive-offload: on/ { print interface, "lro" }' >$prefix/offloads
}

restore_offloads() {
    [[ -e $prefix/offloads ]] || return 0
    local name offload
    while read -r name offload; do ethtool -K "$name" "$offload" on || true; done <$prefix/offloads
    rm $prefix/offloads
}

start_sensor() {
    $prefix/sensor.sh prepare
    if [[ $mode == live ]]; then
        install -m 644 "$examples/iotctl.service" $unit
        systemctl --quiet enable iotctl.service
        if is_systemd_running; then
            systemctl daemon-reload
            systemctl start iotctl.service
        fi
    else
        install -m 644 "$examples/crontab" $crontab
        $prefix/sensor.sh start 2>&1 >/dev/null </dev/null |
            setsid --fork logger --tag iotctl --priority daemon.warning &>/dev/null
    fi
}

remove_temporary_files() {
    rm -rf "$TMPDIR"
    [[ $(readlink $prefix/venv) == "$environment" ]] || rm -rf "$environment"
}

install_node() {
    check_installation_options
    # /tmp may be in memory, and pip unpacks over 400 MB.
    TMPDIR=$(mktemp -d /var/tmp/iotctl-install.XXXXXX) environment=''
    export TMPDIR PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
    trap remove_temporary_files EXIT
    local packages=(ca-certificates ethtool iproute2 logrotate tcpdump)
    if [[ $mode == cron ]]; then packages+=(cron); fi
    install_packages "${packages[@]}"
    create_user_and_directories
    for name in allow.csv node.conf; do
        [[ -e $configuration/$name ]] || install -m 644 "$examples/$name" $configuration
    done
    select_python
    create_environment
    verify_model
    stop_sensor "$mode"
    restore_offloads
    install_files
    save_offloads
    start_sensor
    log_step "installed in $mode mode on $interface, in $(du -sm $prefix | cut -f1) MiB
  alerts:    iotctl alerts $logs/eve.json
  messages:  journalctl -t iotctl
  settings:  $configuration"
}

uninstall_node() {
    stop_sensor none
    restore_offloads
    [[ $(readlink /usr/local/bin/iotctl) != $prefix/* ]] || rm /usr/local/bin/iotctl
    if id iotctl &>/dev/null; then
        run_as_service_user rm -rf $state/.cache "/var/tmp/iotctl-$(id -u iotctl)"
    fi
    rm -rf $prefix /etc/logrotate.d/iotctl $metrics_link $logs/iotctl.prom
    if $is_purge; then
        rm -rf $configuration $state $logs
        # The spool's name is generic, so it may hold other programs' captures.
        rm -f $spool/ring*.pcap*
        [[ ! -d $spool ]] || rmdir --ignore-fail-on-non-empty $spool
        if id iotctl &>/dev/null; then userdel iotctl; fi
        log_step "removed the node and its data"
    else
        log_step "removed the node; kept $configuration, $state, $logs and $spool"
    fi
}

parse_arguments "$@"
((EUID == 0)) || fail "run this as root, with sudo"
if $is_uninstall; then uninstall_node; else install_node; fi

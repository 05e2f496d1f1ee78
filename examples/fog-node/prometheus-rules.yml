# Alert rules for the metrics of iotctl detect. Add this file to rule_files in prometheus.yml.
groups:
  - name: iotctl
    rules:
      # A counter's first increase is missed if it was not exported as 0 before, so detect exports
      # every class from the start.
      - alert: IotctlAttack
        expr: >-
          increase(iotctl_alerts_total[10m]) > 0
          or increase(iotctl_provisional_alerts_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} reports {{ $labels.class }}; run iotctl alerts"

      - alert: IotctlNotRunning
        expr: time() - iotctl_last_run_timestamp_seconds > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "detect has not run on {{ $labels.instance }} for 5 minutes; see journalctl -t iotctl"

      - alert: IotctlMetricsMissing
        expr: >-
          last_over_time(iotctl_last_run_timestamp_seconds[7d])
          unless iotctl_last_run_timestamp_seconds
          or absent(iotctl_last_run_timestamp_seconds)
          unless on () last_over_time(iotctl_last_run_timestamp_seconds[7d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No iotctl metrics arrive from {{ or $labels.instance \"any node\" }}"

      - alert: IotctlSensorSilent
        expr: iotctl_sensor_silent == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} receives no packets; check its cable and mirror port"

      - alert: IotctlPacketsLost
        expr: >-
          increase(iotctl_spool_gaps_total[1h]) > 0
          or increase(iotctl_failed_files_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has captures that were corrupt, or deleted before they were read"

      - alert: IotctlOneWayTraffic
        expr: >-
          increase(iotctl_one_way_flows_total[30m]) > 20
          and increase(iotctl_one_way_flows_total[30m]) > increase(iotctl_two_way_flows_total[30m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sees one direction of most TCP connections; mirror both directions"

      - alert: IotctlDuplicatePackets
        expr: rate(iotctl_duplicate_packets_total[30m]) > 0.2 * rate(iotctl_packets_total[30m])
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} receives many packets twice; mirror fewer ports"

      - alert: IotctlClockJump
        expr: increase(iotctl_clock_jumps_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The clock of {{ $labels.instance }} jumped, which ends every open flow"

      - alert: IotctlFlowTableFull
        expr: increase(iotctl_evicted_flows_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} ends flows early, because its flow table is full"

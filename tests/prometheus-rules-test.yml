# For `promtool test rules`. Each series has a sample every minute.
rule_files: [../examples/fog-node/prometheus-rules.yml]
tests:
  - name: a healthy node raises no alert
    interval: 1m
    input_series:
      - {series: 'iotctl_last_run_timestamp_seconds{instance="pi"}', values: 0+60x120}
      - {series: 'iotctl_alerts_total{instance="pi",class="scan"}', values: 3x59 0x60} # a restart
      - {series: 'iotctl_sensor_silent{instance="pi"}', values: 0x120}
      - {series: 'iotctl_packets_total{instance="pi"}', values: 0+1000x120}
      - {series: 'iotctl_duplicate_packets_total{instance="pi"}', values: 0+10x120}
      - {series: 'iotctl_one_way_flows_total{instance="pi"}', values: 0+30x120}
      - {series: 'iotctl_two_way_flows_total{instance="pi"}', values: 0+70x120}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 62m, exp_samples: []}
      - {expr: ALERTS, eval_time: 120m, exp_samples: []}

  - name: one provisional alert pages at once
    interval: 1m
    input_series:
      - {series: 'iotctl_provisional_alerts_total{instance="pi",class="scan"}', values: 0x9 1x20}
      - {series: 'iotctl_alerts_total{instance="pi",class="scan"}', values: 0x12 1x17}
    alert_rule_test:
      - {alertname: IotctlAttack, eval_time: 9m, exp_alerts: []}
      - alertname: IotctlAttack
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: pi, class: scan}
            exp_annotations: {summary: pi reports scan; run iotctl alerts}
      - {alertname: IotctlAttack, eval_time: 30m, exp_alerts: []}

  - name: each fault raises its alert, for its node alone
    interval: 1m
    input_series:
      - {series: 'iotctl_last_run_timestamp_seconds{instance="healthy"}', values: 0+60x70}
      - {series: 'iotctl_last_run_timestamp_seconds{instance="stopped"}', values: 0x70}
      - {series: 'iotctl_last_run_timestamp_seconds{instance="off"}', values: 0+60x9 stale}
      - {series: 'iotctl_sensor_silent{instance="pi"}', values: 0x60 1x9}
      - {series: 'iotctl_spool_gaps_total{instance="pi"}', values: 0x60 1x9}
      - {series: 'iotctl_clock_jumps_total{instance="pi"}', values: 0x60 1x9}
      - {series: 'iotctl_evicted_flows_total{instance="pi"}', values: 0x65 500x4}
      - {series: 'iotctl_packets_total{instance="pi"}', values: 0+1000x70}
      - {series: 'iotctl_duplicate_packets_total{instance="pi"}', values: 0+500x70}
      - {series: 'iotctl_one_way_flows_total{instance="pi"}', values: 0+99x70}
      - {series: 'iotctl_two_way_flows_total{instance="pi"}', values: 0+1x70}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="IotctlNotRunning",instance="stopped"}', value: 1}
          - {labels: '{alertname="IotctlMetricsMissing",instance="off"}', value: 1}
          - {labels: '{alertname="IotctlSensorSilent",instance="pi"}', value: 1}
          - {labels: '{alertname="IotctlPacketsLost",instance="pi"}', value: 1}
          - {labels: '{alertname="IotctlClockJump",instance="pi"}', value: 1}
          - {labels: '{alertname="IotctlFlowTableFull",instance="pi"}', value: 1}
          - {labels: '{alertname="IotctlDuplicatePackets",instance="pi"}', value: 1}
          - {labels: '{alertname="IotctlOneWayTraffic",instance="pi"}', value: 1}

  - name: metrics that never arrive are reported
    alert_rule_test:
      - alertname: IotctlMetricsMissing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No iotctl metrics arrive from any node}

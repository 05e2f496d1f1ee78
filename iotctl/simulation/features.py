"""The features and training options that let a model of simulated traffic work on real traffic.

All other flow features, such as timing, window sizes and header sizes, identify a testbed, so
`simulate` writes them as context.
"""

from iotctl.simulation.labels import SAMPLE_WEIGHT
from iotctl.table.steps.simulation import TrainingDefaultsJson

# A larger value never makes a flow less suspicious. With this constraint, the model stays right
# at volumes above the simulated ones.
MONOTONE_FEATURES = (
    *("dns_name_max_bytes", "dns_label_max_bytes", "dns_unusual_queries", "dns_subdomain_changes"),
    *("mqtt_publishes", "login_failures", "icmp_echo_size_changes", "icmp_echo_mismatches"),
    *("arp_conflict_packets", "arp_unsolicited_replies", "arp_shared_mac", "src_arp_conflicts"),
    *("src_ports_2s", "src_ports_60s", "src_ports_600s"),
    *("src_failed_flows_60s", "src_failed_flows_600s"),
    *("dst_peers_2s", "dst_peers_60s", "dst_ports_2s", "dst_ports_60s"),
    *("src_unanswered_share_60s", "src_empty_share_60s", "src_reset_share_60s"),
    *("dst_unanswered_share_60s", "dst_empty_share_60s"),
    *("sweep_peers_60s", "sweep_peers_600s", "sweep_failed_flows_60s", "sweep_failed_flows_600s"),
    *("pair_flows_2s", "pair_flows_60s", "pair_ports_60s", "pair_ports_600s"),
    *("pair_failed_flows_60s", "pair_failed_flows_600s"),
    *("service_flows_2s", "service_flows_60s", "service_peers_60s"),
    *("service_failed_flows_60s", "service_open_flows_60s"),
    *("client_flows_60s", "client_flows_600s", "client_open_flows_60s"),
    *("client_error_flows_60s", "client_error_flows_600s", "client_unusual_dns_flows_600s"),
    *("client_error_share_600s", "client_unusual_dns_share_600s", "sweep_failed_share_600s"),
    *("outer_src_flows_60s", "outer_dst_flows_60s", "outer_dst_failed_flows_60s"),
    *("dst_peak_packets_2s", "dst_peak_packets_60s", "dst_peak_bytes_2s"),
)
UNCONSTRAINED_FEATURES = (
    *("protocol", "service_class", "tcp_state", "arp_operation", "dst_cast"),
    *("src_private", "dst_private", "src_reflector_port", "unsolicited_syn_ack"),
    *("fwd_packets", "bwd_packets", "fwd_payload_bytes", "bwd_payload_bytes"),
    *("fwd_payload_mean_bytes", "bwd_payload_mean_bytes", "bwd_rst_packets"),
    *("dns_queries", "mqtt_connects", "http_requests"),
    *("fwd_rst_packets", "fwd_data_packets", "dns_name_entropy", "icmp_echo_max_bytes"),
    *("arp_announcements", "src_flows_60s", "src_peers_60s", "dst_flows_60s"),
)
PORTABLE_FEATURES = UNCONSTRAINED_FEATURES + MONOTONE_FEATURES
TRAINING_DEFAULTS = TrainingDefaultsJson(
    monotone=list(MONOTONE_FEATURES), weight=SAMPLE_WEIGHT, rounds=800, threshold=0.8
)

"""The numbers of network protocols that the flow meter, the simulator and alerts share."""

ICMP, IGMP, TCP, UDP, GRE, ESP, ICMPV6, SCTP = 1, 2, 6, 17, 47, 50, 58, 132
# ARP has no IP protocol number, so its rows carry its EtherType, which exceeds all of them.
ARP = 0x0806
PROTOCOLS_WITH_PORTS = (TCP, UDP, SCTP)
# The names that alerts use.
PROTOCOL_NAMES = {
    ICMP: "ICMP",
    IGMP: "IGMP",
    4: "IP-in-IP",
    TCP: "TCP",
    UDP: "UDP",
    41: "IPv6",
    GRE: "GRE",
    ESP: "ESP",
    51: "AH",
    ICMPV6: "IPv6-ICMP",
    89: "OSPF",
    103: "PIM",
    112: "VRRP",
    SCTP: "SCTP",
    ARP: "ARP",
}

FIN, SYN, RST, PSH, ACK, URG = (1 << bit for bit in range(6))  # TCP flags
ARP_REQUEST, ARP_REPLY = 1, 2
FRAGMENT_HEADER = 44  # of IPv6
IPV4_MAPPED_PREFIX = 0xFFFF << 32  # precedes an IPv4 address in the low word of an IPv6 address
LINK_ETHERNET, LINK_RAW_IP = 1, 101  # LINKTYPE_ values of tcpdump.org

"""The classes of service, and the well-known ports from which they are inferred."""

from enum import IntEnum


class ServiceClass(IntEnum):
    """The values of the column `service_class`."""

    OTHER = 0
    LOGIN = 1
    WEB = 2
    DNS = 3
    MESSAGING = 4
    INDUSTRIAL = 5
    DISCOVERY = 6
    MANAGEMENT = 7
    MEDIA = 8


class Application(IntEnum):
    """A protocol that is recognized by its port or its first bytes. Checkpoints store the codes."""

    UNKNOWN = 0
    OTHER_LOGIN = 1  # SSH or VNC, whose payload is not inspected
    TELNET = 2
    FTP = 3  # also SMTP, which has the same greeting and reply format
    HTTP = 4
    RTSP = 5
    TLS = 6
    DNS = 7
    MQTT = 8
    COAP = 9
    MODBUS = 10


CLASS_PORTS = {
    ServiceClass.LOGIN: (
        *(21, 22, 23, 2222, 2323, 513, 3389, 5555, 5900, 5901),  # shells and remote desktops
        *(25, 110, 143, 445, 465, 587, 993, 995),  # mail and SMB
        *(1433, 1521, 3306, 5432, 6379, 27017),  # databases
    ),
    ServiceClass.WEB: (80, 81, 443, 7547, 8000, 8008, 8080, 8081, 8443, 8888),
    ServiceClass.DNS: (53, 853),
    ServiceClass.MESSAGING: (1883, 8883, 5222, 5223, 5671, 5672, 5683, 5684),
    ServiceClass.INDUSTRIAL: (102, 502, 2404, 3671, 4840, 9600, 20000, 34964, 44818, 47808),
    ServiceClass.DISCOVERY: (137, 138, 1900, 3702, 5353, 5355),
    ServiceClass.MANAGEMENT: (67, 68, 69, 123, 161, 162, 514, 546, 547),
    ServiceClass.MEDIA: (554, 1935, 3478, 5004, 5060, 8554),
}
# TLS is missing because it carries every class of service.
APPLICATION_CLASSES = {
    Application.OTHER_LOGIN: ServiceClass.LOGIN,
    Application.TELNET: ServiceClass.LOGIN,
    Application.FTP: ServiceClass.LOGIN,
    Application.HTTP: ServiceClass.WEB,
    Application.RTSP: ServiceClass.MEDIA,
    Application.MQTT: ServiceClass.MESSAGING,
}
# The application that a flow is assumed to carry until its payload identifies another.
TCP_APPLICATIONS = {
    21: Application.FTP,
    23: Application.TELNET,
    53: Application.DNS,
    80: Application.HTTP,
    502: Application.MODBUS,
    554: Application.RTSP,
    1883: Application.MQTT,
    2323: Application.TELNET,
    8080: Application.HTTP,
}
UDP_APPLICATIONS = {53: Application.DNS, 5683: Application.COAP}
# UDP services that answer a small request with a large reply.
REFLECTOR_PORTS = (
    *(17, 19, 53, 69, 111, 123, 137, 161, 177, 389, 427, 500, 520, 623, 1194, 1434, 1701, 1900),
    *(3283, 3389, 3478, 3702, 4070, 4500, 5060, 5093, 5351, 5353, 5683, 10001, 11211, 27015),
    *(32414, 33848, 37810, 47808),
)

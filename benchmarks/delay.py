"""A delay line for the packets that a host sends. It stands in for tc netem, which many kernels lack."""

import collections
import contextlib
import fcntl
import os
import select
import socket
import struct
import time

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI, _SO_SNDBUFFORCE = 0x400454CA, 0x0001, 0x1000, 32
_TICK_S = 0.001  # packets move in batches, so that the line takes little of the cores that the workers train on


def hold_packets(tun: str, device: str, delay_s: float) -> None:
    """Forever: sends each IPv4 packet that is routed to `tun` out of `device`, `delay_s` later."""
    inlet = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(inlet, _TUNSETIFF, struct.pack("16sH", tun.encode(), _IFF_TUN | _IFF_NO_PI))
    outlet = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    outlet.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
    outlet.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, 2**26)  # so that only the device's own queue fills
    os.nice(-20)
    held: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        if held:
            time.sleep(_TICK_S)
        else:
            select.select([inlet], [], [])
        now = time.monotonic()
        with contextlib.suppress(BlockingIOError):
            while packet := os.read(inlet, 2**16):
                if packet[0] >> 4 == 4:
                    held.append((now + delay_s - _TICK_S, packet))  # it loses half a tick at each end
        while held and held[0][0] <= now:
            packet = held.popleft()[1]
            outlet.sendto(packet, (socket.inet_ntoa(packet[16:20]), 0))

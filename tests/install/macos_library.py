"""A pytest plugin for ARM Linux: it loads the library of the wheel for macOS, and makes swarm call that.

The processor is the same, and so is the way in which the codec's functions get their arguments. So this runs the very
instructions that a Mac would, though with glibc's memcpy and without Apple's loader.
"""

import ctypes
import mmap
import os
import struct
from pathlib import Path
from types import SimpleNamespace

from swarm.codec import native

SEGMENT, SYMBOLS, DYNAMIC_SYMBOLS = 0x19, 0x2, 0xB  # load commands
POINTER_SECTIONS = (6, 7)  # the types of the sections that hold the addresses of imports
LOCAL_SYMBOL = 0x80000000


def load_commands(image):
    at = 32
    for _ in range(struct.unpack_from("<I", image, 16)[0]):
        kind, size = struct.unpack_from("<2I", image, at)
        yield kind, image[at : at + size]
        at += size


def load(image):
    """Returns the mapping, and the address of each symbol in it."""
    commands = list(load_commands(image))
    memory = mmap.mmap(-1, 2**22, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    base, libc = ctypes.addressof(ctypes.c_char.from_buffer(memory)), ctypes.CDLL(None)
    symbols_at, count, names_at = struct.unpack_from("<3I", dict(commands)[SYMBOLS], 8)
    symbols = [struct.unpack_from("<I4xQ", image, symbols_at + 16 * index) for index in range(count)]
    symbols = [(image[names_at + name :].partition(b"\0")[0].decode()[1:], value) for name, value in symbols]
    (imports_at,) = struct.unpack_from("<I", dict(commands)[DYNAMIC_SYMBOLS], 56)
    for segment in (body for kind, body in commands if kind == SEGMENT):
        address, _, offset, length = struct.unpack_from("<4Q", segment, 24)
        memory[address : address + length] = image[offset : offset + length]
        for at in range(72, len(segment), 80):
            start, size, flags, first = struct.unpack_from("<2Q16x2I", segment, at + 32)
            holds_imports = flags & 0xFF in POINTER_SECTIONS
            # The only other pointers are those of the back ends' tables and of the statuses' texts.
            if not holds_imports and not (segment[8:].startswith(b"__DATA") and segment[at:].startswith(b"__const")):
                continue
            for index, place in enumerate(range(start, start + size, 8)):
                (value,), symbol = struct.unpack_from("<Q", memory, place), LOCAL_SYMBOL
                if holds_imports:
                    (symbol,) = struct.unpack_from("<I", image, imports_at + 4 * (first + index))
                if symbol & LOCAL_SYMBOL or symbols[symbol][1]:
                    value += base
                else:  # Apple's lazy binder is never called, since every import is bound here
                    value = ctypes.cast(getattr(libc, symbols[symbol][0], libc.abort), ctypes.c_void_p).value
                struct.pack_into("<Q", memory, place, value)
    return memory, {name: base + value for name, value in symbols}


def pytest_configure(config):
    config.mapping, addresses = load(Path(os.environ["MACOS_LIBRARY"]).read_bytes())
    members = {name: getattr(native.lib, name) for name in dir(native.lib)}
    for name in (each for each in members if each.startswith("swarm_")):
        members[name] = native.ffi.cast(native.ffi.typeof(members[name]), addresses[name])
    native.lib = SimpleNamespace(**members)


def pytest_report_header():
    return "with the library for macOS"

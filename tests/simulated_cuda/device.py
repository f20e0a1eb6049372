"""The card, and the compiled shim that lends it the host's memory. It must load before torch does."""

import ctypes
import importlib.util
import os
import subprocess
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

SOURCE, TORCH = Path(__file__).with_name("shim.cpp"), Path(importlib.util.find_spec("torch").origin).parent
CAPABILITIES = {"T4": (7, 5), "A100": (8, 0), "H100": (9, 0)}
FREE_GIB = {"T4": 14.5, "A100": 39.5, "H100": 79.0}


def _built_shim():
    key = zlib.crc32(bytes(TORCH) + SOURCE.read_bytes())
    built = Path(tempfile.gettempdir(), f"simulated-cuda-{key}.so")
    if not built.exists():
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{TORCH}/include", f"-L{TORCH}/lib"]
        flags += [f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        subprocess.run(["g++", SOURCE, "-o", own := built.with_suffix(f".{os.getpid()}"), *flags], check=True)
        own.replace(built)
    return built


shim = ctypes.PyDLL(str(_built_shim()))
shim.alias.argtypes, shim.alias.restype = [ctypes.c_void_p], ctypes.py_object
shim.point_at.argtypes, shim.point_at.restype = [ctypes.c_void_p] * 2, None
shim.bytes_held.restype = ctypes.c_int64


@dataclass
class Card:
    """
    Attributes:
        share: Of its memory, what the process may take.
        peak: The most bytes that it has held.
        multiplies: If off, matrix products and attention give zeros. It is for measuring memory.
    """

    name: str
    share: float = 1.0
    peak: int = 0
    multiplies: bool = True

    @property
    def capability(self):
        return CAPABILITIES[self.name]

    @property
    def total(self):
        return int(FREE_GIB[self.name] * 2**30)

    @property
    def held(self):
        return shim.bytes_held()


card = Card(os.environ.get("SIM_CARD", "A100"))

"""What every benchmark says of the machine that it ran on."""

import platform
from pathlib import Path

# Linux's names for the instructions that decide which kernels run.
_FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx_vnni": "VNNI",
    "avx512_vnni": "VNNI",
    "avx512_bf16": "bf16",
    "bf16": "bf16",
    "amx_tile": "AMX",
}


def processor_name(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """With its instructions, since virtual machines give several generations the same name."""
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    features = ", ".join(dict.fromkeys(name for flag, name in _FEATURES.items() if flag in flags))
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({features})" if features else name

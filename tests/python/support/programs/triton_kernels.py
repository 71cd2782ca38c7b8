"""Builds the named hand-written kernels for sm_90, and prints what came of each. Needs no torch."""

import hashlib
import json
import os
import struct
import sys

import settings
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice


@triton.jit
def scale(x, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)
    tl.store(at, libdevice.erf(tl.load(at).to(tl.float32)) * settings.FACTOR)


@triton.jit
def matmul(x, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(8):
        total = tl.dot(tl.load(at + k * 8192), tl.load(at + k * 8192 + 4096), total)
    tl.store(at, total)


@triton.jit
def endless(x, BLOCK: tl.constexpr):
    for k in tl.range(1 << 24, loop_unroll_factor=1 << 22):
        tl.store(x + k, tl.load(x + k + BLOCK))


@triton.jit
def bad_assembly(x, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)
    tl.store(
        at, tl.inline_asm_elementwise("nonsense $0;", "=h,h", [tl.load(at)], tl.float16, True, 1)
    )


def machine_code(cubin):
    """Returns only the executable sections, because the others name the source's folder."""
    (table,) = struct.unpack_from("<Q", cubin, 40)
    (count,) = struct.unpack_from("<H", cubin, 60)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + 64 * i) for i in range(count))
    return b"".join(cubin[start : start + size] for flags, start, size in sections if flags & 4)


def build(name):
    source = ASTSource(
        globals()[name],
        {"x": "*fp16", "BLOCK": "constexpr"},
        {"BLOCK": 64},
        {(0,): [["tt.divisibility", 16]]},
    )
    target = GPUTarget("cuda", int(os.environ.get("ARCH", "90")), 32)
    try:
        kernel = triton.compile(source, target, json.loads(os.environ.get("OPTIONS", "{}")))
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    code = machine_code(kernel.asm["cubin"])
    assert code
    return {
        "code": hashlib.sha256(code).hexdigest(),
        "target": kernel.asm["ptx"].split(".target ")[1].split()[0],
        "stages": sorted(kernel.asm),
        "metadata": repr(kernel.metadata),
    }


print("\n" + json.dumps([build(name) for name in sys.argv[1:]]))

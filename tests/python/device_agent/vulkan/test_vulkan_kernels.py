"""Shaders on `vulkan:0`: what reflection makes of them, and what is refused or caught."""

import struct

import pytest
import torch
from support.device.shaders import SCALE

import stoker

COUNT = """#version 450
layout(binding = 0) buffer X { int x[]; };
layout(push_constant) uniform P { int n; };
void main() {
  for (int i = 0; i < n; ++i) x[0] += 1;
  if (n > 0) return;
  x[0] = -1;
}
"""


def shader(declarations, body=""):
    extensions = ["buffer_reference", "shader_explicit_arithmetic_types"]
    required = "".join(f"#extension GL_EXT_{name} : require\n" for name in extensions)
    return f"#version 450\n{required}{declarations}\nvoid main() {{ {body} }}"


def values(tensor):
    return torch.from_dlpack(tensor).tolist()


@pytest.fixture(scope="module")
def spirv(validated_stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spirv")
    (folder / "k.comp").write_text(SCALE)
    validated_stack.cli("build", "k.comp", "--target", "vulkan", "-o", "k.spv", cwd=folder)
    return folder / "k.spv"


def test_source_and_spirv_run_alike_with_no_signature(vulkan, spirv):
    x = vulkan.tensor(torch.ones(100))
    for source in (SCALE, spirv, spirv.read_bytes()):
        vulkan.kernel(source, "scale")(x, 2.0, 99, grid=2)
    vulkan.kernel(spirv, "scale", signature="float*, float, unsigned")(x, 3, 1, grid=1, block=64)
    assert values(x) == [24] + [8] * 98 + [1]
    with pytest.raises(stoker.InvalidArgument, match=r"takes \(float32\*, float32, uint32\)"):
        vulkan.kernel(spirv, "scale", signature="float*, float, long")
    with stoker.device("cpu") as cpu, pytest.raises(stoker.InvalidArgument, match="is SPIR-V"):
        cpu.kernel(spirv, "scale")


@pytest.mark.full
def test_a_shader_is_a_pytorch_operator_and_can_be_tuned(vulkan):
    scale = stoker.custom_op(
        "vulkan_test::scale", vulkan.kernel(SCALE, "scale"), grid=lambda x, *_: -(-len(x) // 64)
    )
    scale(torch.ones(0), 5.0, 0)
    x = torch.ones(3)
    scale(x, 5.0, 3)
    assert x.tolist() == [5, 5, 5]
    tuning = stoker.tune(
        vulkan,
        SCALE.replace("64", "BLOCK"),
        "scale",
        space={"BLOCK": [2, 4]},
        arguments=[x, 2.0, 3],
        expected={0: 2 * x},
        grid=1,
    )
    assert [trial.outcome for trial in tuning.trials] == ["wrong", "ok"]


@pytest.mark.parametrize("target", ["1.1", "1.3"])
def test_parameters_are_the_bindings_in_order_and_then_the_push_constants(vulkan, target):
    source = shader(
        """
        layout(binding = 7) writeonly buffer Y { double y[]; };
        layout(binding = 2) readonly buffer H { f16vec2 h[]; };
        layout(binding = 4) readonly buffer A { int a[]; };
        layout(binding = 4) readonly buffer B { float b[]; };
        layout(buffer_reference, buffer_reference_align = 4) readonly buffer R { uint at[]; };
        struct S { int8_t c; uint64_t d; };
        layout(push_constant) uniform P { ivec3 v; S s[2]; R r; };
        """,
        "y[0] = h[0].y; y[1] = a[0]; y[2] = v.z; y[3] = s[1].c; y[4] = s[1].d; y[5] = r.at[1];",
    )
    kernel = vulkan.kernel(source, "k", options=[f"--target-env=vulkan{target}"])
    types = "const float16*, const void*, float64*, int32, int32, int32, "
    types += "int8, uint64, int8, uint64, const uint32*"
    with pytest.raises(stoker.InvalidArgument) as refusal:
        kernel()
    assert f"k({types}) takes 11 arguments" in str(refusal.value)

    h, a = vulkan.tensor(torch.tensor([0, 1.5]).half()), vulkan.tensor(torch.tensor([-2]).int())
    r = vulkan.tensor(torch.tensor([0, 0, 9], dtype=torch.uint32)).view(2, "uint32", 4)
    y = vulkan.zeros(6, "float64")
    kernel(h, a, y, 0, 0, 3, 0, 0, -4, 2**40, r, grid=1)
    assert values(y) == [1.5, -2, 3, -4, 2**40, 9]


def test_a_wrong_launch_is_refused_before_it_runs(vulkan):
    scale, x = vulkan.kernel(SCALE, "scale"), vulkan.tensor(torch.ones(100))
    for arguments, options, reason in [
        ((x.view(4, "int32"), 2, 1), {"grid": 1}, r"tensor of int32\[4\]"),
        ((x, 2, -1), {"grid": 1}, "does not fit"),
        ((x, 2, 1), {}, "needs a grid$"),
        ((x, 2, 1), {"grid": 1, "block": 32}, r"built for the block \(64, 1, 1\)"),
        ((x, 2, 1), {"grid": 1, "shared_bytes": 4}, "shared memory"),
    ]:
        with pytest.raises(stoker.InvalidArgument, match=reason):
            scale(*arguments, **options)
    assert values(x) == [1] * 100


def test_what_lavapipe_cannot_bind_is_refused_before_it_runs(lavapipe):
    scale, x = lavapipe.kernel(SCALE, "scale"), lavapipe.empty(2**25 + 4)
    with pytest.raises(stoker.InvalidArgument, match="binds at most 128 MiB"):
        scale(x, 2, 1, grid=1)
    with pytest.raises(stoker.InvalidArgument, match="multiple of 16 bytes"):
        scale(x.view(4, "float32", 4), 2, 1, grid=1)
    last = x.view(4, "float32", 2**27)
    last.copy_from(torch.ones(4))
    scale(last, 2, 4, grid=1)
    assert values(last) == [2] * 4


@pytest.mark.parametrize(
    ("declarations", "reason"),
    [
        ("layout(binding = 0) uniform U { float u; };", "uniform block"),
        ("layout(binding = 0, r32f) uniform image2D i;", "an image or a sampler"),
        ("layout(set = 1, binding = 0) buffer X { float x[]; };", "set 0"),
        ("layout(binding = 0) buffer X { float x[]; } many[2];", "array of buffers"),
        ("layout(push_constant) uniform P { int i; mat2 m; };", "push constant at byte 8"),
        ("layout(push_constant) uniform P { int i[33]; };", "more than 32 parameters"),
        ("layout(push_constant) uniform P { layout(offset = 8192) int i; };", "8196 bytes of push"),
        ("layout(local_size_x = 1024, local_size_y = 64) in;", "65536 threads"),
        ("shared vec4 s[1 << 20];", "16777216 bytes of shared memory"),
    ],
)
def test_a_shader_that_cannot_be_launched_is_refused_with_the_reason(vulkan, declarations, reason):
    with pytest.raises(stoker.InvalidArgument, match=reason):
        vulkan.kernel(shader(declarations), "k")


def test_damaged_and_foreign_binaries_are_refused(vulkan, spirv):
    whole = spirv.read_bytes()
    for length in range(4, len(whole), 3):
        with pytest.raises(stoker.InvalidArgument, match="SPIR-V"):
            vulkan.kernel(whole[:length], "scale")
    shader_capability, tessellation = (struct.pack("<2I", 0x20011, n) for n in (1, 3))
    for binary, reason in [
        (b"\x7fELF" + whole[4:], "not SPIR-V"),
        (whole[:4] + struct.pack("<I", 0x10900) + whole[8:], "SPIR-V 1.9"),
        (whole.replace(shader_capability, tessellation), "capability 3"),
        (whole.replace(b"main", b"mine"), "no such entry point; it has mine"),
    ]:
        with pytest.raises(stoker.InvalidArgument, match=reason):
            vulkan.kernel(binary, "scale", signature="")
    assert vulkan.kernel(whole.replace(b"main", b"mine"), "mine").name == "mine"


@pytest.mark.parametrize("target", ["1.1", "1.3"])
def test_a_loop_that_lavapipe_ends_early_is_a_fault_and_not_a_wrong_result(lavapipe, target):
    count = lavapipe.kernel(COUNT, "count", options=[f"--target-env=vulkan{target}"])
    x = lavapipe.zeros(1, "int32")
    count(x, 70_000, grid=1)
    with pytest.raises(stoker.KernelFault, match=r"kernel count failed: .* 65,535 loop iterations"):
        lavapipe.synchronize()
    assert values(x) == [65_535]
    x.zero()
    count(x, 65_000, grid=1)
    assert values(x) == [65_000]


def test_a_write_past_a_binding_is_dropped_and_debug_mode_reports_it(lavapipe):
    x = lavapipe.tensor(torch.ones(8))
    lavapipe.kernel(SCALE, "scale")(x.view(4, "float32"), 2, 8, grid=1)
    assert values(x) == [2] * 4 + [1] * 4
    with stoker.device("vulkan:0", debug=True) as careful:
        scale = careful.kernel(SCALE, "scale")
        # The second ends where its memory does, with no room for a redzone.
        for count, reason in [(3, "wrote past the end of argument 0"), (64, "SIGSEGV")]:
            scale(careful.zeros(count), 2, count + 1, grid=2)
            with pytest.raises(stoker.KernelFault, match=f"kernel scale .*{reason}"):
                careful.synchronize()

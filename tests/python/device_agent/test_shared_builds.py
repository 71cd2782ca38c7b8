"""The kernels of one source share a build."""

import numpy as np
import pytest

import stoker


def builds(stack):
    return stack.metrics("compile")["stoker_compile_builds_total"]


def result(kernel, device):
    x = device.zeros(1, "int32")
    kernel(x)
    return np.from_dlpack(x)[0]


def test_the_kernels_of_a_file_and_its_headers_are_built_once(stack, tmp_path):
    (tmp_path / "more.h").write_text("void in_header(int* x) { *x = 5; }\n")
    file = tmp_path / "kernels.c"
    file.write_text(
        r"""#include "more.h"
        static int helper(int n) { return n; }
        const char* text = "void in_text(int* x) {";  // void in_comment(int* x) {
        void plain(int* restrict x) { if (x) { *x = helper(1); } }
        extern "C" { __attribute__((noinline)) void unmangled(int* x) { *x = '}' - 123; } }
        namespace ops::inner { void plain(int* x) noexcept { *x = 3; } }
        #ifdef ABSENT
        void left_out(int* x) { *x = 0; }
        void either(int* x) { *x = 0; }
        #else
        void either(int* x) { *x = 4; }
        #endif
        void overloaded(int*) {}
        void overloaded(float*) {}
        int main() { return 0; }"""
    )
    cpu = stoker.device("cpu")
    names = ["plain", "unmangled", "ops::inner::plain", "either", "in_header"]
    assert [result(cpu.kernel(file, name), cpu) for name in names] == [1, 2, 3, 4, 5]
    assert builds(stack) == 1
    for name in ("left_out", "overloaded", "in_text"):
        with pytest.raises(stoker.CompileError, match=f"^cannot find kernel {name}: "):
            cpu.kernel(file, name)


def test_static_kernels_share_a_build_and_not_their_variables(stack):
    source = """static int calls;
    static void one(int* x) { *x = ++calls; }
    namespace { void ten(int* x) { *x = calls += 10; } }"""
    cpu = stoker.device("cpu")
    assert [result(cpu.kernel(source, name), cpu) for name in ("one", "ten")] == [1, 10]
    assert builds(stack) == 1


def test_a_kernel_is_built_alone_if_another_function_spoils_the_shared_build(cpu):
    source = """extern "C" void nowhere();
    static void unused() { nowhere(); }
    static void wanted(int* x) { *x = 6; }
    #define DEFINE(name) void name(int* x) { *x = 7; }
    DEFINE(by_macro)"""
    assert [result(cpu.kernel(source, name), cpu) for name in ("wanted", "by_macro")] == [6, 7]

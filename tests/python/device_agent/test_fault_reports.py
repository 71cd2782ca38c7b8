"""What the error and the agent's log say of a crash."""

import pytest

import stoker

CRASHES = """#include <algorithm>
#include <cstdlib>
#include "helper.h"
void direct(int* x) {
  *x = 1;
}
void in_library(int*) {
  std::abort();
}
void in_template(int* x) {
  std::fill(x, x + 100, 7);
}
void in_header(int* x) {
  helper(x);
}
void on_a_thread(int* x) {
#pragma omp parallel num_threads(2)
  *x = 1;
}
void with_no_stack(int*) {
  asm volatile("mov $8, %rbp; mov $0, %rax; movq $1, (%rsp); movl $1, (%rax)");
}"""


def crash(device, file, name, options):
    device.kernel(file, name, options=options)(None)
    with pytest.raises(stoker.KernelFault) as raised:
        device.synchronize()
    return str(raised.value)


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_a_crash_names_its_line_if_there_is_debug_information(cpu, tmp_path, level):
    file = tmp_path / "my kérnels.cpp"
    file.write_text(CRASHES)
    (tmp_path / "helper.h").write_text("\ninline void helper(volatile int* x) { *x = 2; }\n")
    places = {
        "direct": "my kérnels.cpp:5",
        "in_library": "my kérnels.cpp:8",
        "in_template": "my kérnels.cpp:11",
        "in_header": "helper.h:2",
        "on_a_thread": "my kérnels.cpp:18",
    }
    for name, place in places.items():
        assert crash(cpu, file, name, ["-g", level]).startswith(f"{place}: kernel {name} crashed")
    assert "SIGSEGV (Segmentation fault) at address 0x0" in crash(
        cpu, file, "with_no_stack", ["-g", level]
    )
    assert crash(cpu, file, "direct", [level]).startswith("kernel direct crashed")


def test_the_log_is_rotated_while_the_agent_runs(stack):
    device = stoker.device("cpu")
    # Each of these bytes takes four in the log, where control characters are escaped.
    source = """#include <cstdio>
    void shout() { for (int i = 0; i < 64; ++i) std::printf("%.1023s", TEXT); __builtin_trap(); }"""
    shout = device.kernel(source.replace("TEXT", '"' + "\\1" * 1023 + '"'), "shout")
    for _ in range(80):
        shout()
        with pytest.raises(stoker.KernelFault):
            device.synchronize()
    sizes = {log.name: log.stat().st_size >> 20 for log in stack.home.glob("hosts/*/log/agent.*")}
    assert sizes.keys() == {"agent.log", "agent.log.1"}
    assert sizes["agent.log.1"] == 16 and sizes["agent.log"] <= 16

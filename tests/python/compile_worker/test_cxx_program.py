"""stoker-c++ and `stoker build`, as build tools and people use them."""

import json

import pytest
from support.compile.cxx_project import SHARED, Project, returning, value_of
from support.private_stack import BIN


@pytest.fixture
def project(shared_stack, tmp_path):
    return Project(shared_stack, tmp_path / "my pröject")


def stoker_build(project, *arguments, check=True):
    result = project.run(BIN / "stoker", "build", "--json", *arguments, check=check)
    return json.loads(result.stdout)


def test_queries_are_the_real_compilers_and_log_nothing(project):
    for query in ("--version", "-v", "-dumpfullversion"):
        ours, real = project.cxx(query), project.run("g++", query)
        assert ours.stdout == real.stdout
        assert ours.stderr.splitlines()[-1:] == real.stderr.splitlines()[-1:]
    assert project.results() == []


def test_standard_input_and_executables_pass_through(project):
    project.cxx("-x", "c++", "-", "-o", "program", input="int main() { return 3; }")
    assert project.run("./program", check=False).returncode == 3
    assert project.results() == ["passed"]


def test_an_error_has_the_users_path_line_and_message(project):
    project.write({"src/k.cpp": "#include <b.h>\n", "inc/b.h": "\n\nint x = nope;\n"})
    source = project.folder / "src/k.cpp"
    result = project.cxx("-c", source, "-Iinc", check=False)
    assert result.returncode == 1
    assert f"In file included from {source}:1" in result.stderr
    assert "\ninc/b.h:3:9: error: 'nope' was not declared" in result.stderr
    assert project.results() == ["failed"]
    assert not (project.folder / "k.o").exists()


def test_a_hit_repeats_the_warnings_with_its_own_path(project):
    for folder in ("a", "b"):
        project.write({f"{folder}/k.cpp": "void f() { int unused; }"})
        assert (
            f"{folder}/k.cpp:1:16: warning" in project.cxx("-Wall", "-c", f"{folder}/k.cpp").stderr
        )
    assert project.results() == ["built", "hit"]


def test_ninja_rebuilds_after_a_hit_when_a_header_changes(project):
    rules = "rule cxx\n command = stoker-c++ -MMD -MF $out.d -shared -fPIC -I'a b' $in -o $out\n"
    rules += " depfile = $out.d\n deps = gcc\nbuild k.so: cxx k.cpp\n"
    source = returning("N", "#include <n.h> // for ninja")
    project.write({"build.ninja": rules, "k.cpp": source, "a b/n.h": "#define N 1"})
    for command in (["ninja"], ["ninja", "-t", "clean"], ["ninja"], ["ninja"]):
        project.run(*command)
    project.write({"a b/n.h": "#define N 2"})
    project.run("ninja")
    assert project.results() == ["built", "hit", "built"]
    assert value_of(project.folder / "k.so") == 2


def test_the_source_is_never_overwritten(project):
    project.write({"k.cpp": returning(1)})
    assert project.cxx(*SHARED, "k.cpp", "-o", "k.cpp", check=False).returncode == 1
    assert (
        project.run(BIN / "stoker", "build", "k.cpp", "-o", "./k.cpp", check=False).returncode == 1
    )
    assert (project.folder / "k.cpp").read_text() == returning(1)


def test_a_missing_or_circular_compiler_is_named(project):
    project.env["STOKER_CXX"] = "no-such-compiler"
    assert "no-such-compiler" in project.cxx("--version", check=False).stderr
    project.env["STOKER_CXX"] = project.script("loop", 'exec stoker-c++ "$@"')
    assert "leads back" in project.cxx("-c", "k.cpp", check=False).stderr


def test_build_reports_whether_it_was_cached(project):
    project.write({"k.cpp": returning("N + M + L", "#include <n.h>"), "inc/n.h": "#define N 1"})
    command = ["-I", "inc", "-D", "M=20", "k.cpp", "--target", "cpu", "-o", "k.so", "--", "-DL=300"]
    assert [stoker_build(project, *command)["cached"] for _ in range(2)] == [False, True]
    assert value_of(project.folder / "k.so") == 321


def test_a_target_other_than_the_workers_own_is_honoured(project):
    tests = "#ifdef __AVX512F__\n#define N 512\n#elif __AVX2__\n#define N 256\n"
    tests += "#else\n#define N 0\n#endif"
    project.write({"k.cpp": returning("N", tests)})
    for processor, width in (("x86-64", 0), ("haswell", 256), ("skylake-avx512", 512)):
        report = stoker_build(project, "k.cpp", "-o", "k.so", "--", f"-march={processor}")
        assert (report["origin"], value_of(project.folder / "k.so")) == ("pool", width)


def test_a_failed_build_gives_structured_diagnostics_and_sarif(project):
    project.write({"my k.cpp": "void f(int);\nvoid g() { f(); }\nint h() {}\n"})
    report = stoker_build(project, "my k.cpp", "-o", "k.so", "--sarif", "k.sarif", check=False)
    assert not report["ok"]
    places = [(d["severity"], d["file"], d["line"]) for d in report["diagnostics"]]
    assert places == [("error", "my k.cpp", 2), ("note", "my k.cpp", 1), ("warning", "my k.cpp", 3)]

    sarif = json.loads((project.folder / "k.sarif").read_text())
    assert sarif["version"] == "2.1.0"
    error, warning = sarif["runs"][0]["results"]
    assert error["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20k.cpp"},
        "region": {"startLine": 2, "startColumn": 13},
    }
    assert error["relatedLocations"][0]["message"]["text"] == "declared here"
    assert (warning["level"], warning["ruleId"]) == ("warning", "-Wreturn-type")


def test_c_is_built_as_c(project):
    project.write({"k.c": "long value(void) { return sizeof 'a'; }"})
    assert stoker_build(project, "k.c", "-o", "k.so")["origin"] == "pool"
    assert value_of(project.folder / "k.so") == 4


def test_every_failure_is_reported_as_json_and_a_wrong_target_as_usage(project):
    assert "absent.cpp" in stoker_build(project, "absent.cpp", "-o", "x", check=False)["reason"]
    project.write({"k.cpp": "int x = nope;"})
    colour = stoker_build(project, "k.cpp", "-o", "x", "--", "-fdiagnostics-color", check=False)
    assert colour["diagnostics"][0]["message"] == "'nope' was not declared in this scope"
    wrong = project.run(BIN / "stoker", "build", "k.cpp", "--target=sm90", "-o", "x", check=False)
    assert (wrong.returncode, 'unknown target "sm90"' in wrong.stderr) == (2, True)

"""Whatever changes the compiler's output changes the key, or the build is not cached."""

import os
import shutil
import time

import pytest
from support.compile.cxx_project import SHARED, Project, metric, returning
from support.private_stack import REPOSITORY, PrivateStack, eventually

USES_N = returning("N", '#include "n.h"')
ONE, TWO = "#define N 1\n", "#define N 2\n"

# Files that give 1, flags, and files to write so that the same command gives 2.
EDITS = {
    "source": ({"k.cpp": returning(1)}, [], {"k.cpp": returning(2)}),
    "header beside the source": ({"k.cpp": USES_N, "n.h": ONE}, [], {"n.h": TWO}),
    "header on the path": ({"k.cpp": USES_N, "é b/n.h": ONE}, ["-Ié b"], {"é b/n.h": TWO}),
    "new header beside the source": ({"k.cpp": USES_N, "b/n.h": ONE}, ["-Ib"], {"n.h": TWO}),
    "new header earlier on the path": (
        {"k.cpp": USES_N, "a/other.h": "", "b/n.h": ONE},
        ["-Ia", "-Ib"],
        {"a/n.h": TWO},
    ),
    "new directory earlier on the path": (
        {"k.cpp": returning("N", "#include <x/y/n.h>"), "b/x/y/n.h": ONE, "a/x/other.h": ""},
        ["-Ia", "-Ib"],
        {"a/x/y/n.h": TWO},
    ),
    "new header beside a header": (
        {"k.cpp": returning("N", "#include <m.h>"), "a/m.h": '#include "n.h"', "b/n.h": ONE},
        ["-Ib", "-Ia"],
        {"a/n.h": TWO},
    ),
    "header that is only tested for": (
        {"k.cpp": returning("N", f"#if __has_include(<t.h>)\n{TWO}#else\n{ONE}#endif")},
        ["-Ia"],
        {"a/t.h": ""},
    ),
    "include_next": (
        {"k.cpp": USES_N, "a/n.h": "#include_next <n.h>", "b/n.h": ONE},
        ["-Ia", "-isystem", "b"],
        {"b/n.h": TWO},
    ),
    "header named by a macro": (
        {"k.cpp": returning("N", "#define S(x) #x\n#include S(n.h)"), "b/n.h": ONE},
        ["-Ib"],
        {"b/n.h": TWO},
    ),
    "header up a directory": (
        {"k.cpp": returning("N", "#include <../c/n.h>"), "b/other.h": "", "c/n.h": ONE},
        ["-Ib"],
        {"c/n.h": TWO},
    ),
    "forced include": ({"k.cpp": returning("N"), "n.h": ONE}, ["-include", "n.h"], {"n.h": TWO}),
    "CRLF and a byte order mark": (
        {"k.cpp": "\ufeff" + USES_N.replace("\n", "\r\n"), "b/n.h": ONE},
        ["-Ib"],
        {"b/n.h": TWO},
    ),
}


@pytest.fixture(scope="module")
def settled(shared_stack, tmp_path_factory):
    """A project for each edit, old enough for its files' stamps to be remembered."""
    projects = {}
    for name, (files, _, _) in EDITS.items():
        projects[name] = Project(shared_stack, tmp_path_factory.mktemp("edit"), files)
        projects[name].write({"k.cpp": files["k.cpp"] + f"// {name}\n"})
    written = time.time()
    eventually(lambda: time.time() > written + 2.1)
    return projects


@pytest.fixture
def project(shared_stack, tmp_path):
    return Project(shared_stack, tmp_path / "my pröject")


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_misses(settled, edit):
    project, (_, flags, changes) = settled[edit], EDITS[edit]
    assert project.build(*flags) == ("built", 1)
    assert project.build(*flags) == ("hit", 1)
    before = {name: os.stat(project.folder / name) for name in changes.keys() & EDITS[edit][0]}
    project.write(changes)
    for name, stat in before.items():
        os.utime(project.folder / name, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert project.build(*flags) == ("built", 2)


def test_the_order_of_flags_counts(project):
    project.write({"k.cpp": returning("N", "#ifndef N\n#define N 0\n#endif")})
    assert project.build("-DN=1", "-UN") == ("built", 0)
    assert project.build("-UN", "-DN=1") == ("built", 1)


def test_each_request_uses_its_own_environment(stack, tmp_path):
    project = Project(stack, tmp_path, {"k.cpp": USES_N, "a/n.h": ONE, "b/n.h": TWO, "tmp/x": ""})
    project.env |= {"CPATH": str(tmp_path / "a"), "TMPDIR": str(tmp_path / "tmp")}
    assert project.build("-isystem", "b") == ("built", 1)  # The pool starts with those set.
    shutil.rmtree(tmp_path / "tmp")
    del project.env["CPATH"], project.env["TMPDIR"]
    assert project.build("-isystem", "b") == ("built", 2)


def test_each_request_uses_its_own_namespace(stack, tmp_path):
    project = Project(stack, tmp_path, {"k.cpp": returning(1)})
    for namespace in ("first", "second", ""):  # The pool starts with the first set.
        project.env["STOKER_CACHE_NAMESPACE"] = namespace
        assert [project.build() for _ in range(2)] == [("built", 1), ("hit", 1)]
    assert metric(stack, "jobs_enqueued_total") == 3


def test_the_time_is_never_cached_however_it_is_spelled(project):
    project.write({"k.cpp": returning("sizeof J(__TI, ME__)", "#define J(a, b) a##b")})
    assert project.build() == ("local", 9)


def test_a_linked_archive_counts(project):
    project.write({"k.cpp": returning("n()", "int n();")})
    for n in (1, 2):
        project.write({"n.cpp": f"int n() {{ return {n}; }}"})
        project.run("g++", "-c", "-fPIC", "n.cpp")
        project.run("ar", "rcs", "libn.a", "n.o")
        assert project.build("-L.", "-ln") == ("built", n)
        assert project.build("n.o") == ("built", n)


def test_a_shared_library_counts_by_its_symbols_and_links_as_the_real_one(project):
    def link_against(text):
        project.write({"n.cpp": text, "versions": "V1 { global: *; };"})
        project.run("g++", *SHARED, "n.cpp", "-Wl,--version-script=versions", "-o", "libn.so")
        link = [*SHARED, "k.cpp", "-L.", "-ln", "-lm", "-Wl,-z,defs"]
        project.cxx(*link, "-o", "ours.so")
        project.run("g++", *link, "-o", "real.so")
        assert (project.folder / "ours.so").read_bytes() == (
            project.folder / "real.so"
        ).read_bytes()
        return project.results()[-1]

    project.write(
        {"k.cpp": returning("n() + d + t", "int n(); extern int d; extern __thread int t;")}
    )
    data = "int d = 1; __thread int t; "
    assert link_against(data + "int n() { return 1; }") == "built"
    assert link_against(data + "int n() { return 2; }") == "hit"
    assert link_against(data + "int m; int n() { return 2; }") == "built"


def test_a_folder_with_its_own_libgcc_as_conda_has_is_linked_in_the_pool(project):
    (project.folder / "lib").mkdir()
    for name in ("libgcc_s.so", "libgcc_s.so.1"):
        shutil.copy(
            project.run("g++", f"-print-file-name={name}").stdout.strip(), project.folder / "lib"
        )
    project.write(
        {"k.cpp": "void f(); int value() { try { f(); } catch (...) { throw; } return 1; }"}
    )
    link = [*SHARED, "k.cpp", "-Llib"]
    project.cxx(*link, "-o", "ours.so")
    project.run("g++", *link, "-o", "real.so")
    assert (project.folder / "ours.so").read_bytes() == (project.folder / "real.so").read_bytes()
    project.write({"lib/libgcc_s.so": "/* Another script. */ GROUP ( libgcc_s.so.1 -lgcc -lm )"})
    project.cxx(*link, "-o", "ours.so")
    assert project.results() == ["built", "passed"]


def test_an_object_is_the_real_compilers_bit_for_bit(project):
    source = "#include <cassert>\n#include <vector>\n#include <n.h>\n"
    source += "int f(std::vector<int>& v) { assert(v.size()); return v.at(1) + g(v[0]); }"
    header = "inline int g(int x) { assert(x); return x; }"
    project.write({"k.cpp": source, "../up/n.h": header})
    flags = ["-c", "k.cpp", "-O2", "-march=native", "-I../up"]
    project.cxx(*flags)
    project.run("g++", *flags, "-o", "real.o")
    assert project.results() == ["built"]
    assert (project.folder / "k.o").read_bytes() == (project.folder / "real.o").read_bytes()


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ({"k.cpp": returning("sizeof __TIME__ - 8")}, []),
        ({"k.cpp": USES_N, "b/n.h": "#define N sizeof __DATE__ - 11"}, ["-Ib"]),
        ({"k.cpp": returning("N"), "flags": "-DN=1"}, ["@flags"]),
        ({"k.cpp": returning(1), "v": "{ global: value; local: *; };"}, ["-Wl,--version-script=v"]),
        ({"k.cpp": returning(1), "libs.so": "INPUT(-lm)"}, ["-L.", "-ls"]),
    ],
)
def test_what_cannot_be_keyed_goes_to_the_real_compiler(project, files, flags):
    project.write(files)
    assert project.build(*flags) == ("passed", 1)
    assert (
        "not cached: " in project.cxx("--stoker-key", *SHARED, "k.cpp", *flags, check=False).stderr
    )


def test_the_time_in_a_header_that_is_not_used_does_no_harm(project):
    project.write({"k.cpp": returning(1, "#if 0\n#include <t.h>\n#endif"), "b/t.h": "__TIME__"})
    assert [project.build("-Ib") for _ in range(2)] == [("built", 1), ("hit", 1)]


def test_a_file_that_the_scan_misses_is_never_baked_into_the_cache(project):
    embed = f'asm(".data; n: .inc" "bin \\"{project.folder}/n\\"; .text"); extern char n;'
    project.write(
        {"k.cpp": returning("n", embed.replace("extern", '[[gnu::visibility("hidden")]] extern'))}
    )
    for text in "12":
        project.write({"n": text})
        assert project.build() == ("local", ord(text))


def test_a_source_that_names_its_path_gets_the_right_one(project):
    for name in ("a/k.cpp", "bbb/k.cpp"):
        project.write({name: returning("sizeof __FILE__ - 1")})
        assert project.build(source=name) == ("built", len(name))


@pytest.mark.parametrize("change", ["replaced", "folder replaced", "edited"])
def test_a_header_that_another_host_has_changed_on_nfs_misses(shared_stack, tmp_path, change):
    """A package manager replaces files or folders, and people edit their own in place."""
    project = Project(shared_stack, tmp_path)  # LD_PRELOAD takes no path with a space.
    source = REPOSITORY / "tests/python/support/faults/nfs_attribute_cache.cpp"
    project.run("g++", *SHARED, source, "-o", "nfs.so")
    mount, attributes = project.folder / "mount", project.folder / "attributes"
    attributes.mkdir()
    project.env["LD_PRELOAD"] = str(project.folder / "nfs.so")
    project.env |= {"NFS_MOUNT": str(mount), "NFS_ATTRIBUTES": str(attributes)}
    include = mount / ("own" if change == "edited" else "site-packages") / "library/include"
    header = include / "n.h"
    project.write({"k.cpp": returning("N", f"#include <n.h>\n// {change}"), header: ONE})
    # Nothing is remembered of a file until it has been left alone for two seconds.
    eventually(lambda: time.time() > header.stat().st_ctime + 2.1)
    assert project.build(f"-I{include}") == ("built", 1)
    assert any(entry.name.endswith("|n.h") for entry in attributes.iterdir())

    if change == "replaced":
        header.rename(include / "old.h")
    elif change == "folder replaced":
        include.parent.rename(include.parent.with_name("old"))
    project.write({header: TWO})
    assert project.build(f"-I{include}") == ("built", 2)


def test_a_copied_cache_hits_from_another_home_and_another_directory(stack, tmp_path):
    files = {"k.cpp": returning("N", "#include <n.h>"), "b/n.h": ONE}
    first = Project(stack, tmp_path / "first", files)
    assert first.build("-Ib", "-g1", source=first.folder / "k.cpp") == ("built", 1)
    stack.cli("down")
    shutil.copytree(stack.home, tmp_path / "copy", ignore=shutil.ignore_patterns("run"))
    with PrivateStack(tmp_path / "copy") as copy:
        second = Project(copy, tmp_path / "second", files)
        second.env["HOME"] = str(tmp_path)
        assert second.build("-Ib", "-g1", source=second.folder / "k.cpp") == ("hit", 1)
        second.write({"b/n.h": TWO})
        assert second.build("-Ib", "-g1", source=second.folder / "k.cpp") == ("built", 2)
        assert "header b/n.h" in copy.cli("cache", "explain").stdout


def test_a_new_compiler_behind_an_unchanged_wrapper_misses(project):
    project.write({"k.cpp": returning(1, "// wrapped")})
    real = project.folder / "real"
    real.symlink_to(shutil.which("g++"))
    project.env["STOKER_CXX"] = project.script("wrapper", f'exec "{real}" "$@"')
    assert [project.build() for _ in range(2)] == [("built", 1), ("hit", 1)]
    digest = project.cxx("--stoker-toolchain-digest").stdout

    other = project.patched_compiler("other")
    real.unlink()
    real.symlink_to(other)
    assert [project.build() for _ in range(2)] == [("built", 1), ("hit", 1)]
    assert project.cxx("--stoker-toolchain-digest").stdout != digest


def test_a_wrapper_that_adds_flags_is_obeyed(project):
    project.write({"k.cpp": returning("N")})
    for n in (1, 2):
        project.env["STOKER_CXX"] = project.script("wrapper", f'exec g++ -DN={n} "$@"')
        assert project.build() == ("passed", n)


def test_a_wrapper_that_sets_the_include_path_is_obeyed(project):
    project.write({"k.cpp": returning("N", "#include <n.h>"), "a/n.h": ONE, "b/n.h": TWO})
    assert project.build("-isystem", "a") == ("built", 1)
    project.env["STOKER_CXX"] = project.script("wrapper", 'CPATH=b exec g++ "$@"')
    assert project.build("-isystem", "a") == ("passed", 2)


def test_a_linked_system_header_has_the_neighbours_that_gcc_gives_it(project):
    project.write({"k.cpp": returning("N", "#include <m.h>"), "longer/n.h": ONE})
    project.write({"t/m.h": '#include "n.h"', "t/n.h": TWO})
    (project.folder / "longer/m.h").symlink_to("../t/m.h")
    assert project.build("-isystem", project.folder / "longer") == ("passed", 2)


def test_a_miss_names_one_header_among_many(project):
    project.write({f"many/{n}.h": "" for n in range(20)})
    project.write({"k.cpp": returning(1, "".join(f"#include <{n}.h>\n" for n in range(20)))})
    project.build("-Imany")
    project.write({"many/7.h": "// edited"})
    project.build("-Imany")
    assert "header many/7.h" in project.stack.cli("cache", "explain").stdout

"""pipeline.yaml as people write it, rightly and wrongly."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.pipeline import document
from htpforge.pipeline.cached import load_plan
from htpforge.pipeline.planner import make_plan
from htpforge.pipeline.problems import Problems

CLEAN = """\
version: 1
name: 模型
stages:
  simplify: {uses: simplify, inputs: {model: my models/é.onnx}}
  calibrate: {uses: calibrate, needs: [simplify], with: {precision: fp16}}
  codegen: {uses: qnn_codegen, needs: [calibrate]}
  compile: {uses: htp_compile, needs: [codegen], with: {soc: SM8650, optimization: 3}}
  samples: {uses: samples, needs: [simplify], with: {holdout_fraction: 0.001}}
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        f"---\n{CLEAN}...\n".encode(),
        CLEAN.replace("SM8650", "sm8650").replace("fp16", "FP16").encode(),
        CLEAN.replace("0.001", "1e-3").replace(": 3}}", ": 3.0}}").encode(),
        CLEAN.replace("[simplify]", "simplify").replace("[calibrate]", "[calibrate], with: ").encode(),
        CLEAN.replace("stages:", "x-base: &base {uses: calibrate}\nstages:")
        .replace("{uses: calibrate,", "{<<: *base,")
        .encode(),
    ],
    ids=["bom", "utf-16", "utf-16-be", "crlf", "markers", "case", "numbers", "short-forms", "merge"],
)
def test_files_as_people_save_them_give_the_same_plan(plan, saved):
    assert repr(plan(saved).tasks) == repr(plan(CLEAN.encode()).tasks)


def test_all_errors_come_at_once_with_their_lines(refusal):
    text = refusal("""
        a:
          uses: simplfy
        b:
          uses: calibrate
          with:
            precison: w8a8
            recipe: quick
        c:
          run: x ${input.y}
          run: y
          outputs: {o: ../../up}
        d: {needs: [e], run: x}
        e: {needs: [d, nowhere], run: x}
        f: {run: x, ouputs: {}}
    """)
    assert [line.split(":")[1] for line in text.splitlines() if line.startswith("pipeline.yaml:")] == [
        *("4", "5", "8", "9", "11", "12", "13", "14", "15", "16")
    ]
    for part in [
        "a: there is no stage type simplfy.\nDid you mean simplify?",
        "b: nothing fills its input model.",
        "b: unknown key precison.\nDid you mean precision?",
        'b: recipe cannot be "quick".',
        "c: ${input.y} is not known.\nDid you mean inputs?",
        "duplicate key run: it is already on line 11.",
        "c: output o (../../up) is not inside artifacts/c/.",
        "cycle: d -> e -> d.",
        "e: there is no stage nowhere.",
        "f: unknown key ouputs.\nDid you mean outputs?",
    ]:
        assert part in text


@pytest.mark.parametrize(
    ("stages", "top", "expected"),
    [
        ("a: {run: x, uses: simplify}", "", "needs either uses or run"),
        ("a:", "", "must be a map"),
        ("a/b: {run: x}", "", '"a/b" cannot be a name'),
        ("a: {run: x, outputs: {o: /etc/passwd}}", "", "is not inside artifacts/a/"),
        ("a: {run: x, outputs: {o: '${vars.o}'}}", "vars: {o: ../b}", "is not inside artifacts/a/"),
        ("a: {run: x, outputs: {o: d, p: d/e}}", "", "outputs o and p overlap"),
        ("a: {run: x, inputs: {i: artifacts/b/o}}", "", "which the build rewrites"),
        ("a: {run: x, inputs: {i: .}}", "", "changes with every build"),
        ("a: {run: x, inputs: {i: 'https://example.invalid/m'}}", "", "not pinned"),
        ("a: {run: x, timeout: soon}", "", 'timeout cannot be "soon"'),
        ("a: {run: 'x ${HOME}'}", "", "write $${HOME}"),
        ("a: {run: 'x ${vars.a'}", "", "never closed"),
        ("a: {run: x, with: {n: 1}}", "", "with goes only with uses"),
        ("a: {run: x ${vars.a}}", "", "put quotes around a substitution"),
        ("a:\n\trun: x", "", "not tabs"),
        ("a: !!python/object/apply:os.system [x]", "", "is not supported"),
        ("a: {uses: ./missing.py}", "", "./missing.py does not exist"),
        ("a: {uses: simplify, inputs: {modle: m}}", "", "Did you mean model?"),
        (
            "a: {run: x, outputs: {sum: s}}\nb: {run: x, inputs: {i: {stage: a, output: sun}}}",
            "",
            "mean sum?",
        ),
        ("a: {run: 'x ${matrix.sock}'}", "matrix: {soc: [1]}", "Did you mean soc?"),
        ("a: {run: x, gather: [n]}", "matrix: {n: [1]}", "there is no n to gather"),
        ("a: {run: x}", "matrix: {n: [a/b]}", "cannot name a task"),
        ("a: {run: x}", "matrix: {n: [a=b]}", "cannot name a task"),
        ("a: {run: x}", "matrix: {n: ['..']}", "cannot name a task"),
        ("a: {run: x}", "matrix: {n: [{size: 1}]}", "needs a name"),
        ("a: {run: x}", "matrix: {n: [1, '1']}", "has 1 twice"),
        ("a: {run: x}", "matrix: {n: []}", "has no values"),
        ("a: {run: x}", "matrix: {n: [320], exclude: [{n: 32}]}", "Did you mean 320?"),
        ("a: {run: x}", "matrix: {n: [1], exclude: [{n: 1}]}", "leaves nothing to build"),
        ("a: {run: '${matrix.m}${matrix.n}'}", "matrix: {m: [a-b, a], n: [c, b-c]}", "both named a-b-c"),
    ],
)
def test_a_mistake_is_named(refusal, stages, top, expected):
    text = refusal(stages, top)
    assert text.startswith("pipeline.yaml:")
    assert expected in text


def test_a_stage_file_that_cannot_be_loaded_is_reported_with_its_line(repo, refusal):
    repo.write("mine.py", "import os\ndef broken(:\n")
    assert "mine.py cannot be loaded: SyntaxError: invalid syntax (mine.py:2)." in refusal(
        "a: {uses: mine.py}"
    )


def test_limits_are_stated_when_they_are_passed(repo, refusal):
    axes = {axis: list(range(90)) for axis in "ab"}
    bomb = "x-0: &a0 [1]\n" + "".join(f"x-{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]\n" for i in range(12))
    assert "limit of 200,000 values" in refusal("a: {run: x}", bomb)
    assert "limit of 40 levels" in refusal("a: {run: x}", "x-a: " + "[" * 50 + "]" * 50)
    assert "no finished anchor" in refusal("a: {run: x}", "x-a: &a [*a]")
    assert "limit of 10,000" in refusal("a: {run: x}", f"matrix: {axes | {'c': [1, 2]}}")
    wide = "\n".join(f"{name}: {{run: '${{matrix.a}} ${{matrix.b}}'}}" for name in "xyz")
    assert "limit of 20,000" in refusal(wide, f"matrix: {axes}")
    big = f"vars: {{big: {'x' * 500_000}}}"
    assert "limit of 2,000,000" in refusal(f"a: {{run: x, tools: {['${vars.big}'] * 500}}}", big)
    repo.write("pipeline.yaml", "#" * 2**20 + "\n")
    with pytest.raises(UserError, match="limit of 1 MiB"):
        load_plan(repo.root, {}, repo / "plan.json")


words = st.sampled_from(
    ["a", "b", "run", "stage", "output", "name", "url", "${vars.a}", "${matrix.a}", "..", ""]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=5,
)
keys = st.sampled_from(
    ["run", "uses", "needs", "inputs", "outputs", "with", "gather", "tools", "env", "timeout"]
)


@given(st.dictionaries(words, values))
def test_what_pyyaml_writes_is_read_back(value):
    assert document.read(yaml.safe_dump(value).encode(), Problems()) == value


@given(st.dictionaries(keys, values, max_size=2), values, values, st.booleans())
def test_no_pipeline_ends_in_a_traceback(tmp_path_factory, parts, variable, axis, with_axis):
    stages = {"a": {"run": "x", "outputs": {"a": "a"}}, "b": {"run": "${inputs.a} ${outputs.a}"} | parts}
    top = {
        "version": 1,
        "vars": {"a": variable},
        "matrix": {"a": axis if with_axis else [1]},
        "stages": stages,
    }
    try:
        assert make_plan(tmp_path_factory.getbasetemp(), yaml.safe_dump(top).encode(), {}).tasks
    except UserError as error:
        assert str(error).startswith("pipeline.yaml:")

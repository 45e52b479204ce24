"""The matrix, wiring and substitutions."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from htpforge.pipeline.planner import make_plan
from support.repo import pipeline_text

CHAIN = """
convert: {uses: paddle_to_onnx, inputs: {model: models/rec}}
simplify: {uses: simplify, needs: [convert], with: {shapes: {x: [1, 3, 48, "${matrix.width}"]}}}
samples: {uses: samples, needs: [simplify], inputs: {data: data}}
calibrate: {uses: calibrate, needs: [simplify, samples]}
codegen: {uses: qnn_codegen, needs: [calibrate]}
compile: {uses: htp_compile, needs: [codegen], with: {soc: "${matrix.soc}"}}
verify: {uses: verify, needs: [compile]}
release: {uses: release, needs: [verify]}
"""
MATRIX = "name: rec\nmatrix: {width: [320, 640], soc: [SM8650, SM8550]}"
GATHERING = CHAIN.replace("needs: [codegen],", "needs: [codegen], gather: [width],")


def producers(task):
    return {name: [link["task"] for link in links] for name, links in task.links.items()}


def test_a_stage_fans_out_only_over_the_axes_that_it_or_its_upstream_uses(plan):
    made = plan(CHAIN, MATRIX)
    assert [len(names) for names in made.variants.values()] == [1, 2, 2, 2, 2, 4, 4, 1]
    assert made.tasks["simplify:640"].options["shapes"] == {"x": [1, 3, 48, 640]}
    assert made.tasks["compile:320-SM8550"].folder == "artifacts/compile/320-SM8550"


def test_inputs_come_from_the_nearest_ancestor_in_the_same_variant(plan):
    made = plan(CHAIN, MATRIX)
    found = producers(made.tasks["verify:640-SM8650"])
    assert (found["context"], found["model"]) == (["compile:640-SM8650"], ["simplify:640"])
    assert found["samples"] == ["samples:640"]
    links = made.tasks["release"].links["accuracy"]
    assert [link["companions"]["context"]["task"] for link in links] == made.variants["compile"]
    assert made.stages["verify"]["gate"]
    assert made.stages["release"]["product"]
    assert made.tasks["release"].outputs["bundle"] == "rec.tar.gz"


def test_a_stage_after_a_gather_gets_what_was_gathered(plan):
    made = plan(GATHERING, MATRIX.replace("]}", "], exclude: [{width: 640, soc: sm8550}]}"))
    links = made.tasks["verify:SM8650"].links["model"]
    assert [(link["task"], link["axes"]) for link in links] == [
        ("simplify:320", {"width": "320"}),
        ("simplify:640", {"width": "640"}),
    ]
    assert producers(made.tasks["verify:SM8550"])["samples"] == ["samples:320"]
    assert made.tasks["compile:SM8650"].outputs["wrapper.640"] == "model_ctx.640.onnx"


def test_a_tie_is_an_error_that_names_both_stages_and_can_be_broken(plan, refusal):
    stages = """
        a: {uses: paddle_to_onnx, inputs: {model: a}}
        b: {uses: paddle_to_onnx, inputs: {model: b}}
        simplify: {uses: simplify, needs: [a, b]%s}
    """
    assert "pipeline.yaml:5: simplify: input model is ambiguous: a and b both give onnx." in refusal(
        stages % ""
    )
    assert producers(plan(stages % ", inputs: {model: {stage: b}}").tasks["simplify"]) == {"model": ["b"]}


def test_several_artifacts_for_an_input_that_takes_one_are_refused(refusal):
    stages = CHAIN.replace("needs: [simplify, samples]", "needs: [simplify, samples], gather: width")
    assert "calibrate: input model takes one static_onnx, but gets 2." in refusal(stages, MATRIX)


def test_a_check_sees_upstream_options_and_its_error_is_reported_once(refusal):
    stages = CHAIN.replace("[simplify, samples]}", "[simplify, samples], with: {precision: fp16}}")
    text = refusal(stages, MATRIX.replace("SM8550", "QCS6490"))
    assert text.startswith("pipeline.yaml:10: compile: QCS6490 has no fp16")
    assert text.count("pipeline.yaml:") == 1


def test_the_key_of_a_built_in_stage_covers_its_own_library_and_not_the_others(plan):
    code = plan(CHAIN, MATRIX).code
    assert "htpforge/paddle/convert.py" in code["paddle_to_onnx"]["files"]
    assert any(name.startswith("htpforge/paddle/ops/") for name in code["paddle_to_onnx"]["files"])
    assert "htpforge/quant/calibrate.py" not in code["paddle_to_onnx"]["files"]
    assert "onnx" in code["paddle_to_onnx"]["packages"]


def test_variables_keep_their_type_and_are_overridden(plan, refusal):
    stages = "a: {run: 'x ${matrix.n} v${vars.version} $${HOME} ${vars.list}'}"
    top = "vars: {version: 1.10, list: [1, 2]}\nmatrix: {n: '${vars.list}'}"
    assert plan(stages, top).tasks["a:2"].command[1:6] == [
        {"words": ["2"]},
        " v",
        {"words": ["1.10"]},
        " ${HOME} ",
        {"words": ["1", "2"]},
    ]
    assert list(plan(stages, top, list="3,4").tasks) == ["a:3", "a:4"]
    assert "Did you mean version?" in refusal(stages, top, verison="2")


AXES = {"a": ["1", "2"], "b": ["3", "4"], "c": ["5", "6"]}
subsets = st.sets(st.sampled_from(list(AXES)))
cells = list(itertools.product(*AXES.values()))


@given(subsets, subsets, subsets, st.sets(st.sampled_from(cells), max_size=7))
def test_a_task_needs_exactly_the_variants_that_share_a_cell_with_it(tmp_path_factory, up, own, gather, gone):
    gather &= up | own

    def command(axes):
        return " ".join(["x", *(f"${{matrix.{axis}}}" for axis in sorted(axes))])

    def name(stage, axes, cell):
        return f"{stage}:{'-'.join(v for a, v in zip(AXES, cell, strict=True) if a in axes)}".rstrip(":")

    exclude = [dict(zip(AXES, cell, strict=True)) for cell in sorted(gone)]
    stages = (
        f"up: {{run: '{command(up)}'}}\ndown: {{needs: up, gather: {sorted(gather)}, run: '{command(own)}'}}"
    )
    text = pipeline_text(stages, f"matrix: {AXES | {'exclude': exclude}}")
    made = make_plan(tmp_path_factory.getbasetemp(), text.encode(), {})
    edges = {(name("up", up, c), name("down", (up | own) - gather, c)) for c in cells if c not in gone}
    assert {(need, task.name) for task in made.tasks.values() for need in task.needs} == edges
    assert set(made.tasks) == {task for edge in edges for task in edge}

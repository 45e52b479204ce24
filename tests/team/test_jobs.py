import json
import shlex

TOP = """
vars: {tag: plain}
matrix: {width: [1, 2], soc: [A, B]}
"""
STAGES = """
convert: {outputs: {out: f}, run: 'echo ${vars.tag} > ${outputs.out}'}
calibrate:
  inputs: {f: {stage: convert}}
  outputs: {out: f}
  run: (cat ${inputs.f}; echo ${matrix.width}) > ${outputs.out}
compile:
  inputs: {f: {stage: calibrate}}
  outputs: {out: f}
  run: (cat ${inputs.f}; echo ${matrix.soc}) > ${outputs.out}
pack:
  gather: [width, soc]
  inputs: {f: {stage: compile}}
  outputs: {out: f}
  run: cat ${inputs.f} > ${outputs.out}
"""


def test_the_listed_jobs_do_each_piece_of_work_once_in_separate_checkouts(checkout):
    listed = json.loads(checkout(STAGES, TOP).htpforge("jobs", "tag=two words"))
    assert [job["name"] for job in listed["jobs"]] == ["A", "B"]
    ran = []
    for job in [listed["common"], *listed["jobs"], listed["final"]]:
        repo = checkout(STAGES, TOP)
        statuses = repo.build(*shlex.split(job["command"])[1:])
        ran.append([name for name, status in statuses.items() if status == "ran"])
    assert ran == [
        ["convert", "calibrate:1", "calibrate:2"],
        ["compile:1-A", "compile:2-A"],
        ["compile:1-B", "compile:2-B"],
        ["pack"],
    ]
    alone = checkout(STAGES, TOP, HTPFORGE_REMOTE_CACHE="off")
    alone.build("tag=two words")
    assert repo.read("artifacts/pack/f") == alone.read("artifacts/pack/f")
    assert {name.partition("/")[0] for name in repo.artifacts()} == {"compile", "pack"}


def test_jobs_can_split_by_another_axis_and_a_selection(checkout):
    listed = json.loads(checkout(STAGES, TOP).htpforge("jobs", "--by", "width", "compile"))
    assert listed["common"]["tasks"] == ["convert"]
    assert listed["jobs"][1]["tasks"] == ["compile:2-A", "compile:2-B"]
    assert listed["final"] == {"tasks": [], "command": "true"}


def test_an_axis_that_no_task_has_is_refused(checkout):
    assert "Give --by one of width, soc." in checkout(STAGES, TOP).htpforge("jobs", "--by", "chip", code=1)

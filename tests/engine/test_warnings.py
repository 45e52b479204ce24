import re

from support import REPO

STAGE = """\
    import warnings
    from htpforge import Output, stage

    @stage(outputs={"o": Output("o.txt")})
    def careful(ctx):
        for _ in range(2):
            ctx.warn("The labels look <shuffled>.")
        warnings.warn("a library's own chatter")
        ctx.outputs["o"].write_text("o")
"""


def test_a_warning_is_shown_whenever_its_result_is_used(repo):
    repo.write("mine.py", STAGE)
    repo.pipeline("careful: {uses: ./mine.py}")
    for status in ("ran", "up-to-date", "restored"):
        output = repo.doit()
        assert repo.last("status") == {"careful": status}
        assert output.count("careful: The labels look <shuffled>.") == 1 and "chatter" not in output
        assert repo.last("warnings") == {"careful": ["The labels look <shuffled>."]}
        if status == "up-to-date":
            repo.doit("clean")
    repo.replace("mine.py", "range(2)", "range(0)")
    assert "shuffled" not in repo.doit()


def test_the_engine_names_no_stage_type():
    names = [path.stem for path in (REPO / "stages").glob("[a-z]*.py")]
    folders = [REPO / "src/htpforge" / name for name in ("engine", "driver", "team")]
    of_aws = r'(?!(?<=profile=configured\.get\()"profile")'  # A login's profile is no stage.
    named = re.compile(rf"""{of_aws}["']({"|".join(names)})["']""")
    assert not [path for folder in folders for path in folder.rglob("*.py") if named.search(path.read_text())]

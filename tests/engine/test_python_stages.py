"""Users' own stage types, through the real command."""

import hashlib
import http.server
import json
import threading
from functools import partial

import pytest

SCALE = """
from htpforge import Input, OptionError, Output, stage

def tools(options):
    from pathlib import Path
    return {"sdk": Path("sdk.so"), "compiler": Path("version.txt").read_text()}

@stage(
    inputs={"text": Input(related=lambda path: [path.with_suffix(".extra")])},
    outputs={"result": Output("result.txt")},
    options={
        "properties": {
            "times": {"type": "integer", "default": 1},
            "tables": {"type": "array", "items": {"anyOf": [{"type": "null"}, {"format": "path"}]}},
            "hook": {"type": "string", "format": "function"},
        }
    },
    tools=tools,
)
def scale(ctx):
    import helper

    if ctx.options["times"] < 0:
        raise OptionError("times", "times is negative.")
    text, extra = ctx.inputs["text"], ctx.inputs["text"].with_suffix(".extra")
    parts = [text.read_text() * ctx.options["times"], helper.MARK, ctx.options["tables"][1].read_text()]
    ctx.progress("scaling", 1, 1)
    print("scaled")
    ctx.note("1 file")
    ctx.outputs["result"].write_text(ctx.options["hook"](" ".join(parts)) + "+" * extra.exists())
"""


@pytest.fixture
def scaled(repo):
    repo.env["PYTHONDONTWRITEBYTECODE"] = ""  # Bytecode is one more thing that can go stale.
    files = {"stages/scale.py": SCALE, "stages/helper.py": "MARK = 'a'", "in.txt": "x", "table.txt": "t"}
    files |= {"hooks.py": "from lib.case import change", "lib/case.py": "change = str.lower"}
    for name, text in (files | {"sdk.so": "1", "version.txt": "1.0"}).items():
        repo.write(name, text)
    repo.pipeline(
        """
        scale:
          uses: ./stages/scale.py
          inputs: {text: in.txt}
          with:
            tables: [null, table.txt]
            hook: hooks.py:change
            times: ${vars.times}
        """,
        "vars: {times: 1}",
    )
    output = repo.doit("-v", "2")
    assert "  | scaled" in output
    assert "artifacts/scale/result.txt  (1 file)" in output
    return repo


def test_all_that_a_stage_type_reads_is_in_its_key(scaled):
    for name, text, reason, result in [
        ("stages/helper.py", "MARK = 'b'", "code changed (stages/helper.py)", "x b t"),
        ("lib/case.py", "change = str.upper", "code changed (lib/case.py)", "X B T"),
        ("table.txt", "u", "table.txt changed", "X B U"),
        ("sdk.so", "2", "tool sdk changed", "X B U"),
        ("version.txt", "2.0", "compiler 1.0 -> 2.0", "X B U"),
    ]:
        scaled.sneak(name, text)
        assert scaled.build() == {"scale": "ran"}
        assert scaled.last("reason") == {"scale": reason}
        assert scaled.read("artifacts/scale/result.txt") == result
    scaled.write("in.extra", "")
    scaled.doit("times=2")
    assert scaled.last("reason") == {"scale": "in.extra changed; times 1 -> 2"}
    assert scaled.read("artifacts/scale/result.txt") == "XX B U+"


def test_spelling_out_a_default_or_editing_an_unused_file_runs_nothing(scaled):
    scaled.replace("pipeline.yaml", "times: ${vars.times}", "# times is 1")
    scaled.write("stages/unused.py", "raise SystemExit")
    assert scaled.build() == {"scale": "up-to-date"}


def test_an_error_about_an_option_is_shown_at_its_line(scaled):
    output = scaled.doit("times=-1", code=1)
    assert "pipeline.yaml:10: scale: times is negative.\n" in output
    assert "Traceback" not in output


def test_an_entry_point_is_keyed_by_its_code_and_the_packages_that_it_imports(repo):
    site = "site-packages"
    repo.env["PYTHONPATH"] = str(repo / site)
    repo.write(f"{site}/plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1\n")
    repo.write(f"{site}/plugin-1.dist-info/entry_points.txt", "[htpforge.stages]\ngreet = plugin:greet\n")
    repo.write(f"{site}/words.dist-info/METADATA", "Name: words\nVersion: 1\n")
    repo.write(f"{site}/words.py", "HELLO = 'hello'")
    repo.write(
        f"{site}/plugin.py",
        """
        from htpforge import Output, stage

        @stage(outputs={"o": Output("o")})
        def greet(ctx):
            import words
            ctx.outputs["o"].write_text(words.HELLO)
        """,
    )
    repo.pipeline("greet: {uses: greet}")
    repo.doit()
    repo.write(f"{site}/words.dist-info/METADATA", "Name: words\nVersion: 2\n")
    repo.write(f"{site}/words.py", "HELLO = 'good day'")
    repo.doit()
    assert repo.last("reason") == {"greet": "words 1 -> 2; code changed (site-packages/words.py)"}
    assert repo.read("artifacts/greet/o") == "good day"


def test_a_gathering_stage_gets_every_variant_with_its_companions_and_provenance(repo):
    repo.write(
        "stages.py",
        """
        import json, multiprocessing, os
        from htpforge import Input, Output, stage

        FILES = {"a": Output("a.bin", "binary"), "b": Output("b.json", "binary")}

        @stage(outputs=FILES, options={"type": "object"})
        def make(ctx):
            with multiprocessing.Pool(1) as pool:
                ctx.outputs["a"].write_text(pool.apply(str, [ctx.options["n"]]))
            ctx.outputs["b"].write_text(os.environ["OPENBLAS_NUM_THREADS"])

        @stage(inputs={"binary": Input("binary")}, outputs={"o": Output("o", "proof")})
        def prove(ctx):
            ctx.outputs["o"].write_text(ctx.inputs["binary"].with_name("b.json").read_text())

        @stage(
            inputs={"proofs": Input("proof", many=True, companions=("binary",))},
            outputs={"o": Output("{name}.json")},
            gathers_all=True,
            provenance=True,
        )
        def pack(ctx):
            found = [
                [one.stage, one.axes, one.path.read_text(), one.companions["binary"].files["a"].read_text()]
                for one in ctx.artifacts["proofs"]
            ]
            ctx.outputs["o"].write_text(json.dumps([found, ctx.provenance]))
        """,
    )
    repo.pipeline(
        """
        make: {uses: 'stages.py:make', with: {n: '${matrix.n}'}}
        prove: {uses: 'stages.py:prove', needs: [make]}
        pack: {uses: 'stages.py:pack', needs: [prove]}
        """,
        "name: demo\nmatrix: {n: [7, 8]}",
    )
    repo.doit("-n", "2")
    found, provenance = json.loads(repo.read("artifacts/pack/demo.json"))
    assert found == [["prove", {"n": "7"}, "1", "7"], ["prove", {"n": "8"}, "1", "8"]]
    assert [task["name"] for task in provenance["tasks"]] == ["make:7", "make:8", "prove:7", "prove:8"]
    assert provenance["tasks"][0]["options"] == {"n": 7}
    assert provenance["tasks"][0]["outputs"]["a"] == hashlib.sha256(b"7").hexdigest()
    assert str(repo.root) not in json.dumps(provenance)


def test_a_url_is_downloaded_once_and_again_if_the_download_is_damaged(repo, tmp_path):
    (tmp_path / "model.bin").write_bytes(b"weights")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, pin = f"http://127.0.0.1:{server.server_port}/model.bin", hashlib.sha256(b"weights").hexdigest()
        repo.env["no_proxy"] = "127.0.0.1"
        repo.pipeline(f"""
            copy:
              inputs: {{model: {{url: '{url}', sha256: {pin}}}}}
              outputs: {{o: o}}
              run: cp ${{inputs.model}} ${{outputs.o}}
        """)
        try:
            assert "not downloaded yet" in repo.htpforge("status")
            assert [repo.build(), repo.build()] == [{"copy": "ran"}, {"copy": "up-to-date"}]
            assert len(asked) == 1
            (download,) = (repo / ".htpforge/downloads").rglob("model.bin")
            download.chmod(0o644)
            download.write_bytes(b"damaged")
            assert repo.build() == {"copy": "up-to-date"}
        finally:
            server.shutdown()
    assert download.read_bytes() == repo.artifacts()["copy/o"] == b"weights"


LENGTH_GATE = """
import time
from htpforge import Input, Output, stage

def measure(ctx):
    print("measuring")
    time.sleep(0.5)
    ctx.outputs["measurement"].write_text(str(len(ctx.inputs["text"].read_text())))

@stage(
    inputs={"text": Input()},
    outputs={"verdict": Output("verdict.txt")},
    options={"properties": {"limit": {"type": "integer"}}},
    measure=measure,
    unmeasured=["limit"],
)
def gate(ctx):
    ctx.outputs["verdict"].write_text(f"{ctx.inputs['measurement'].read_text()} of {ctx.options['limit']}")
"""


def test_gates_that_start_together_take_their_shared_measurement_once(repo):
    repo.write("gate.py", LENGTH_GATE)
    repo.pipeline(
        """
        text: {outputs: {o: text.txt}, run: 'printf abc > ${outputs.o}'}
        strict: {uses: "./gate.py:gate", inputs: {text: {stage: text}}, with: {limit: 4}}
        lax: {uses: "./gate.py:gate", inputs: {text: {stage: text}}, with: {limit: 9}}
        """
    )
    assert set(repo.build("-n", "2").values()) == {"ran"}
    verdicts = [repo.artifact(f"{name}/verdict.txt").read_text() for name in ("strict", "lax")]
    assert verdicts == ["3 of 4", "3 of 9"]
    assert sum("measuring" in log.read_text() for log in (repo / ".htpforge").rglob("*.log")) == 1

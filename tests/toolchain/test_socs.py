import pytest

from htpforge import OptionError, Planned, UserError
from htpforge.qnn.compile import compiler
from htpforge.qnn.compile.context import describe_binary
from htpforge.qnn.compile.target import check_target
from htpforge.qnn.graph import DataType
from htpforge.qnn.lowering import lower
from htpforge.qnn.sdk.process import Worker
from htpforge.qnn.socs import Target, all_socs, find_soc
from htpforge.runners.emulator import Emulator
from support.models import run_once
from support.toolchain import compile_files, conv_graph, example_feed, quantized_example


def after_calibrate(**options):
    return [Planned("codegen", "qnn_codegen", {}), Planned("quantize", "calibrate", options)]


@pytest.mark.parametrize("name", ["sm8650", "Snapdragon 8 Gen 3", "8gen3", "Qualcomm Snapdragon® 8 gen-3"])
def test_every_spelling_of_a_chip_gives_the_same_options(name):
    assert check_target({"soc": name, "arch": "v75"}, []) == {
        "soc": "SM8650",
        "vtcm_mb": 8,
        "optimization": 3,
    }


def test_each_name_in_the_table_leads_to_its_own_row():
    assert all(find_soc(name) is soc for soc in all_socs() for name in (soc.name, *soc.aliases))


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("SM8605", "Did you mean SM8650?"),
        ("57", "Did you mean SM8650, whose id"),
        ("v79", "SM8750, SXR2330P"),
    ],
)
def test_an_unknown_chip_gets_a_suggestion(name, hint):
    with pytest.raises(OptionError, match="Unknown SoC") as raised:
        check_target({"soc": name}, [])
    assert hint in str(raised.value)
    assert raised.value.option == "soc"


@pytest.mark.parametrize(
    ("options", "calibration", "complaint"),
    [
        ({"soc": "QCS6490"}, {"precision": "fp16"}, "no fp16 support, but quantize asks for precision: fp16"),
        ({"soc": "SM8635"}, {"overrides": {"head": {"precision": "fp16"}}}, "precision: fp16 for head"),
        ({"soc": "SM8450"}, {"precision": "w16a16"}, "is v69 and has no 16-bit weights"),
        ({"soc": "SM8450"}, {"precision": "auto", "max_weight_bits": 16}, "asks for max_weight_bits: 16"),
        ({"soc": "QCS6490", "vtcm_mb": 4}, {}, "has 2 MB of VTCM, but vtcm_mb asks for 4"),
        ({"soc": "SM8650", "arch": "73"}, {}, "has HTP architecture v75, but arch says v73"),
    ],
)
def test_what_a_chip_cannot_do_is_refused_when_the_plan_is_made(options, calibration, complaint):
    with pytest.raises(OptionError, match=complaint):
        check_target(options, after_calibrate(**calibration))


def test_what_a_chip_can_do_is_allowed():
    assert check_target({"soc": "SM8550"}, after_calibrate(precision="w16a16"))["soc"] == "SM8550"
    assert (
        check_target({"soc": "SM7325"}, after_calibrate(precision="auto", max_weight_bits=8))["vtcm_mb"] == 2
    )


@pytest.mark.slow
@pytest.mark.parametrize("soc", all_socs(), ids=lambda soc: soc.name)
def test_the_bundled_example_compiles_and_runs_for_every_chip(soc, tmp_path):
    info = compile_files(tmp_path, lower(quantized_example("w8a16"), name="example"), soc=soc.name)
    assert (info["soc"], info["soc_id"], info["arch"]) == (soc.name, soc.id, f"v{soc.arch}")
    with Emulator(tmp_path / "context.bin", info) as emulator:
        [probabilities] = run_once(emulator, example_feed()).values()
    assert probabilities.sum() == pytest.approx(1, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("soc", all_socs(), ids=lambda soc: soc.name)
def test_the_library_agrees_with_the_table(soc, monkeypatch):
    monkeypatch.setattr(compiler, "check_fits", lambda graph, soc: None)

    def takes(**kind):
        with Worker() as worker:
            try:
                binary = compiler.compile_in(worker, [conv_graph(**kind)[0]], Target.of(soc.name))
            except UserError:
                return False
            return describe_binary(worker, binary)["soc_id"] == soc.id

    # The compiler takes fp16 for SM8350, where it is reported to fail, and for the smaller SM7450.
    assert takes(dtype=DataType.FLOAT_16) == (soc.fp16 or soc.name in ("SM8350", "SM7450"))
    assert takes(dtype=DataType.UFIXED_POINT_16, weight_bits=16) == soc.wide_weights

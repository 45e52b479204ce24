import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge.errors import UserError
from htpforge.graph.simplify import simplify
from htpforge.model.encoding import Encoding
from htpforge.quant.calibrate import calibrate
from htpforge.quant.formats.aimet import encodings_json
from htpforge.quant.formats.given import read_entries
from support.quant import block, feeds_for, grids, output_db, split_of, widths
from support.repo import new_repo

SCALES = [0.01 + n / 1000 for n in range(8)]
V0 = {
    "version": "0.6.1",
    "activation_encodings": {
        "r": [{"bitwidth": 8, "dtype": "int", "is_symmetric": "False", "offset": 0, "scale": 0.03}],
        "y": [{"bitwidth": 16, "is_symmetric": "False", "min": -6.0, "max": 7.107}],
    },
    "param_encodings": {
        "w1": [{"bitwidth": 8, "is_symmetric": "True", "offset": -128, "scale": scale} for scale in SCALES]
    },
}
V1 = {
    "version": "1.0.0",
    "activation_encodings": [
        {"name": "r", "dtype": "INT", "bw": 8, "is_sym": False, "scale": [0.03], "offset": [0]},
        {"name": "y", "dtype": "INT", "bw": 16, "is_sym": False, "scale": [0.0002], "offset": [-30000.0]},
    ],
    "param_encodings": [
        {"name": "w1", "dtype": "INT", "bw": 8, "is_sym": True, "scale": SCALES, "offset": [-128] * 8}
    ],
}
V2 = {
    "version": "2.0.0",
    "encodings": [
        {"name": "r", "output_dtype": "int8", "y_scale": 0.03, "y_zero_point": -128},
        {"name": "y", "output_dtype": "uint16", "y_scale": 0.0002, "y_zero_point": 30000},
        {"name": "w1", "output_dtype": "int8", "y_scale": SCALES, "axis": 0},
    ],
}


def with_file(folder, document, source=None, *, samples=True, **options):
    source, path = source or block(), folder / "given.encodings"
    path.write_text(document if isinstance(document, str) else json.dumps(document), encoding="utf-8")
    split = split_of(folder, feeds_for(source, 5)) if samples else None
    return calibrate(source, split, encodings=path, **options)


@pytest.mark.parametrize("recipe", ["fast", "accurate"])
@pytest.mark.parametrize("document", [V0, V1, V2], ids=lambda document: document["version"])
def test_given_encodings_are_kept_and_the_rest_is_calibrated(tmp_path, document, recipe):
    quantized = with_file(tmp_path, document, recipe=recipe)
    found = grids(quantized)
    assert found["r"] == found["a"] == Encoding.of("uint8", 0.03)
    assert found["y"] == Encoding.of("uint16", 0.0002, 30000)
    assert found["w1"] == Encoding.of("int8", SCALES, 0, 0)
    assert widths(quantized)["d_op"] == (16, 16)
    assert output_db(block(), quantized, feeds_for(block(), 5)) > 25


def test_our_own_file_gives_the_same_encodings_without_samples(tmp_path):
    samples = split_of(tmp_path, feeds_for(block(), 5))
    first = calibrate(
        block(), samples, recipe="fast", precision="w8a8", overrides={"y_op": {"precision": "w16a16"}}
    )
    assert grids(with_file(tmp_path, "\ufeff" + encodings_json(first), samples=False)) == grids(first)


def test_the_file_of_an_equalised_model_is_refused(tmp_path):
    source = block(spread=2)
    text = encodings_json(calibrate(source, split_of(tmp_path, feeds_for(source, 5))))
    with pytest.raises(UserError, match="rescaled.*\n.*precision: keep"):
        with_file(tmp_path, text, source, samples=False)


def test_a_float_entry_makes_an_fp16_layer(tmp_path):
    document = {"version": "2.0.0", "encodings": [{"name": "d", "output_dtype": "float16"}]}
    quantized = with_file(tmp_path, document)
    assert widths(quantized)["d_op"][1] == 0
    assert "w2" not in grids(quantized)


def v2(**entry):
    return {"version": "2.0.0", "encodings": [{"name": "w1", "output_dtype": "int8", "y_scale": 0.1} | entry]}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (v2(name="w11"), "no tensor named 'w11'.\nDid you mean w1?"),
        (v2(output_dtype="int4"), "'w1' has 4 bits"),
        (v2(y_scale=SCALES, axis=1), "axis"),
        (v2(block_size=2), "'w1' is quantized in blocks"),
        (v2(y_scale=0.0), "'w1' has a scale that is not a positive number"),
        (v2(y_scale=[0.1, 0.2]), "'w1' has 2 scales for 8 output channels"),
        (v2(name="r", y_scale=SCALES), "'r' is encoded per channel"),
        (v2(y_zero_point=300), "leaves 0 off its grid"),
        ({"version": "3.0.0"}, "its format is 3.0.0"),
        ({}, "has no 'activation_encodings'"),
        ('{"version": ', "cannot be read as JSON.*line 1"),
        (V1, "tensor 'x' has no encoding, and there are no calibration samples"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, document, message):
    with pytest.raises(UserError, match=message):
        with_file(tmp_path, document, samples=False)


@given(st.sampled_from([V0, V1, V2]), st.sampled_from([None, -1, "x", [], {}, 1e300, [[1], 2]]), st.data())
def test_any_damage_to_a_file_is_a_clear_error_or_harmless(tmp_path_factory, document, junk, data):
    holder = damaged = json.loads(json.dumps(document))
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not isinstance(holder[key], dict | list) or data.draw(st.integers(0, 4)) == 4:
            break
        holder = holder[key]
    holder[key] = junk
    try:
        onnx.checker.check_model(with_file(tmp_path_factory.mktemp("damaged"), damaged, recipe="fast"))
    except UserError as error:
        assert "given.encodings: " in error.message


def test_the_stage_writes_both_files_and_reruns_when_the_encodings_change(tmp_path):
    repo = new_repo(
        tmp_path,
        """
version: 1
stages:
  simplify: {uses: simplify, inputs: {model: model.onnx}}
  calibrate: {uses: calibrate, needs: [simplify], with: {encodings: given.json}}
""",
    )
    onnx.save(block(), tmp_path / "model.onnx")
    samples = split_of(tmp_path, feeds_for(block(), 3))
    for precision, bits in (("w8a8", 8), ("w8a16", 16)):
        given = encodings_json(calibrate(block(), samples, recipe="fast", precision=precision))
        (tmp_path / "given.json").write_text(given)
        repo.doit()
        assert {entry["bw"] for entry in repo.json("calibrate/encodings.json")["activation_encodings"]} == {
            bits
        }
    assert output_db(block(), onnx.load(repo.artifact("calibrate/model.onnx")), list(samples)) > 35


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.0.0", "2.0.0"])
def test_aimets_own_export_is_read_whole(test_data, version):
    stem = test_data / "reference/converter/aimet_cls" / f"ppocr_v2_cls_w8a16_v{version}"
    source, path = simplify(stem.with_name(f"{stem.name}.onnx")), stem.with_name(f"{stem.name}.encodings")
    quantized = calibrate(source, None, encodings=path)
    found = grids(quantized)
    entries = {name: entry for name, entry in read_entries(path).items() if entry and entry.bits < 32}
    entries = {name: entry for name, entry in entries.items() if name in found}
    assert len(entries) > 140
    for name, entry in entries.items():
        np.testing.assert_allclose(found[name].scale, entry.scale, rtol=1e-6)
    feeds = [{"x": np.clip(feed["x"] / 4, -1, 1)} for feed in feeds_for(source, 1)]
    assert output_db(source, quantized, feeds) > 10


@pytest.mark.slow
def test_a_real_file_of_format_0_6_1_is_read(test_data):
    entries = read_entries(test_data / "reference/converter/resnet18/resnet18.encodings")
    assert len(entries) > 40
    assert {entry.bits for entry in entries.values()} == {8}


def test_our_file_has_the_quantizer_args_that_qualcomms_converter_reads(tmp_path):
    found = json.loads(encodings_json(with_file(tmp_path, V2, recipe="fast")))["quantizer_args"]
    assert (found["param_bitwidth"], found["per_channel_quantization"]) == (8, True)

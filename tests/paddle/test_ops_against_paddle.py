"""Paddle exports each case and runs it; ONNX Runtime must give the same from our conversion."""

import json
import random
import shutil

import numpy as np
import onnx
import pytest

from htpforge import UserError
from htpforge.paddle.convert import convert, read_program
from htpforge.paddle.legacy_ops import LEGACY_OPS
from htpforge.paddle.locate import locate
from htpforge.paddle.registry import CONVERTERS
from htpforge.runtime import cpu_session
from support.paddle import run_with_paddle
from support.paddle_all_cases import ALL_CASES
from support.paddle_cases import NEED_SHAPES
from support.paddle_damage import damage_values
from support.paddle_inputs import feed_for
from support.paddle_models import run

pytestmark = pytest.mark.slow

CASES = [name for name in ALL_CASES if not name.startswith("refused/")]
# Paddle 3 has dropped these, so it cannot judge them. test_convert.py does.
DROPPED = {"fill_zeros_like", "pad2d", "reshape", "squeeze", "sync_batch_norm", "transpose", "unsqueeze"}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    run_with_paddle("support.paddle_export", root)

    def folder_of(name):
        error = root / name / "error.txt"
        assert not error.exists(), error.read_text()
        return root / name

    return folder_of


def assert_matches_paddle(folder, feed, **options):
    model = convert(folder, **options)
    onnx.checker.check_model(model, full_check=True)
    results = cpu_session(model).run(None, feed)
    with np.load(folder / "expected.npz") as expected:
        for found, wanted, output in zip(results, expected.values(), model.graph.output, strict=True):
            tolerance = {"rtol": 1e-4, "atol": 2e-5} if wanted.dtype.kind == "f" else {"rtol": 0}
            np.testing.assert_allclose(found, wanted, strict=True, err_msg=output.name, **tolerance)
            if wanted.dtype.kind == "i":
                np.testing.assert_array_equal(found, wanted)
            for dim, size in zip(output.type.tensor_type.shape.dim, found.shape, strict=True):
                assert dim.dim_param or dim.dim_value == size


def shapes_of(feed):
    return {name: array.shape for name, array in feed.items()}


@pytest.mark.parametrize("name", CASES)
def test_an_op_matches_paddle_with_dynamic_and_with_fixed_shapes(name, exported):
    folder, feed = exported(name), feed_for(ALL_CASES[name])
    assert_matches_paddle(folder, feed, shapes=shapes_of(feed))
    if name.partition("/")[2] in NEED_SHAPES:
        with pytest.raises(UserError, match=r"shapes: \{x: \[\?, 4, \?, \?\]\}"):
            convert(folder)
    else:
        assert_matches_paddle(folder, feed)


@pytest.mark.parametrize("opset", [13, 17, 19, 23])
def test_another_opset_matches_paddle_or_is_refused_as_too_old(opset, exported):
    refused = []
    for name in CASES:
        if (
            name.startswith(("pir/", "layers/")) and name != "pir/multinomial"
        ):  # The runtime lacks it from 22.
            feed = feed_for(ALL_CASES[name])
            try:
                assert_matches_paddle(exported(name), feed, shapes=shapes_of(feed), opset=opset)
            except UserError as error:
                assert "Raise `opset`" in error.fix
                refused.append(name)
    assert ("pir/deformable" in refused) == (opset < 19)
    assert len(set(refused) - {"pir/deformable"}) <= {13: 6, 17: 2}.get(opset, 0)


def test_every_converter_and_every_legacy_op_has_a_case(exported):
    ops = {name: read_program(locate(exported(name)).graph).ops for name in CASES}
    tried = {CONVERTERS[op.type].function for found in ops.values() for op in found if not op.blocks}
    untried = {name for name, converter in CONVERTERS.items() if converter.function not in tried}
    assert untried == {"pad2d"}
    legacy = {op.written_as for name, found in ops.items() if name.startswith("legacy/") for op in found}
    assert set(LEGACY_OPS) - legacy == DROPPED


def test_a_wrong_value_in_any_op_gives_an_error_or_a_valid_model(exported, tmp_path):
    outcomes = []
    for name in CASES:
        graph = locate(shutil.copytree(exported(name), tmp_path / name)).graph
        data = graph.read_bytes()
        for seed in range(6):
            graph.write_bytes(damage_values(graph, data, random.Random(seed)))
            try:
                onnx.checker.check_model(convert(graph))
                outcomes.append("valid")
            except UserError as error:
                assert str(graph.parent) in error.message
                outcomes.append("error")
    assert set(outcomes) == {"valid", "error"}


def test_a_detector_is_refused_whole_and_builds_when_cut_as_the_error_says(exported):
    folder = exported("refused/detector")
    with pytest.raises(UserError) as refusal:
        convert(folder)
    assert "matrix_nms: the number of images must be fixed" in refusal.value.message
    assert "has 1 unsupported op" in refusal.value.message  # Its branch and its loop convert.

    cut = json.loads(refusal.value.fix.partition("outputs: ")[2])
    assert cut == ["fetch_name_1", "transpose.0", "conv2d.0"]
    boxes, *_ = run(folder, feed_for(ALL_CASES["refused/detector"]), outputs=cut)
    np.testing.assert_allclose(boxes, np.load(folder / "expected.npz")["arr_1"], rtol=1e-4, atol=1e-3)

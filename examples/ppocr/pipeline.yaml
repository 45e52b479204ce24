# PP-OCR's three models for three chips, released as one bundle. README.md says how to run it.
version: 1
name: ppocr

vars:  # Each model is a hub URL or a folder: `doit det=models/det`
  det: hf://PaddlePaddle/PP-OCRv5_mobile_det@0d63e78e2b680928f6b1747d76a08db6e645efb7
  cls: hf://PaddlePaddle/PP-LCNet_x1_0_textline_ori@cd237a44b0e359d4fe38310a416203cf7403faa5
  rec: hf://PaddlePaddle/PP-OCRv5_mobile_rec@682f20538d8c086cb2128e5cfac775e6c4904e85
  images: images  # holds pages/ (whole pictures) and lines/ (cropped lines of text)
  socs: [SM8550, SM8650, SM8750]
  widths: [320, 640]
  page_size: 640
  cls_shape: [1, 3, 80, 160]
  cls_preprocess: {resize: stretch, color: RGB, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  precision: w8a16
  recipe: accurate
  min_sqnr_db: 15
  verify_limit: 32

matrix:
  width: ${vars.widths}  # Only recognition mentions it, so only recognition is built twice.
  soc: ${vars.socs}

x-calibrate: &calibrate {precision: "${vars.precision}", recipe: "${vars.recipe}"}
x-verify: &verify {min_sqnr_db: "${vars.min_sqnr_db}", limit: "${vars.verify_limit}"}

stages:
  # Detection
  det_convert:
    uses: paddle_to_onnx
    inputs: {model: "${vars.det}"}
  det_simplify:
    uses: simplify
    needs: [det_convert]
    with:
      shapes: {x: [1, 3, "${vars.page_size}", "${vars.page_size}"]}
  det_samples:
    uses: samples
    needs: [det_simplify]
    inputs: {data: "${vars.images}/pages"}
    with:
      preprocess: {resize: stretch, color: BGR, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  det_calibrate: {uses: calibrate, needs: [det_simplify, det_samples], with: *calibrate}
  det_codegen: {uses: qnn_codegen, needs: [det_calibrate], with: {graph_name: det, io_names: distinct}}
  det_compile: {uses: htp_compile, needs: [det_codegen], with: {soc: "${matrix.soc}"}}
  det: {uses: verify, needs: [det_compile], with: *verify}

  # Orientation
  cls_convert:
    uses: paddle_to_onnx
    inputs: {model: "${vars.cls}"}
  cls_simplify:
    uses: simplify
    needs: [cls_convert]
    with:
      shapes: {x: "${vars.cls_shape}"}
  cls_samples:
    uses: samples
    needs: [cls_simplify]
    inputs: {data: "${vars.images}/lines"}
    with:
      preprocess: ${vars.cls_preprocess}
  cls_calibrate: {uses: calibrate, needs: [cls_simplify, cls_samples], with: *calibrate}
  cls_codegen: {uses: qnn_codegen, needs: [cls_calibrate], with: {graph_name: cls, io_names: distinct}}
  cls_compile: {uses: htp_compile, needs: [cls_codegen], with: {soc: "${matrix.soc}"}}
  cls: {uses: verify, needs: [cls_compile], with: *verify}

  # Recognition
  rec_convert:
    uses: paddle_to_onnx
    inputs: {model: "${vars.rec}"}
  rec_simplify:
    uses: simplify
    needs: [rec_convert]
    with:
      shapes: {x: [1, 3, 48, "${matrix.width}"]}
  rec_samples:
    uses: samples
    needs: [rec_simplify]
    inputs: {data: "${vars.images}/lines"}
    with:
      preprocess: {resize: pad, color: BGR, mean: 0.5, std: 0.5}
  rec_calibrate: {uses: calibrate, needs: [rec_simplify, rec_samples], with: *calibrate}
  rec_codegen: {uses: qnn_codegen, needs: [rec_calibrate], with: {graph_name: rec, io_names: distinct}}
  rec_compile: {uses: htp_compile, needs: [rec_codegen], with: {soc: "${matrix.soc}"}}
  rec: {uses: verify, needs: [rec_compile], with: *verify}

  dictionary:
    uses: ./dictionary.py
    inputs: {model: "${vars.rec}"}

  release:
    uses: release
    needs: [det, cls, rec]
    inputs:
      files: {stage: dictionary, output: dictionary}

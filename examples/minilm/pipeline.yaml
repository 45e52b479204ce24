# The sentence encoder all-MiniLM-L6-v2 at 128 tokens. README.md says how to run it.
version: 1
name: minilm

vars:
  hub: hf://Xenova/all-MiniLM-L6-v2@751bff37182d3f1213fa05d7196b954e230abad9
  tokens: 128
  soc: SM8650
  recipe: accurate
  verify_limit: 8

stages:
  simplify:
    uses: simplify
    inputs: {model: "${vars.hub}/onnx/model.onnx"}
    with:
      shapes:
        input_ids: [1, "${vars.tokens}"]
        attention_mask: [1, "${vars.tokens}"]
        token_type_ids: [1, "${vars.tokens}"]
  encode:
    uses: ./encode.py
    inputs:
      text: sentences.txt
      tokenizer: ${vars.hub}/tokenizer.json
    with: {tokens: "${vars.tokens}"}
  samples:
    uses: samples
    needs: [simplify]
    inputs:
      data: {stage: encode, output: arrays}
  calibrate:
    uses: calibrate
    needs: [simplify, samples]
    with: {precision: w8a16, recipe: "${vars.recipe}"}
  codegen:
    uses: qnn_codegen
    needs: [calibrate]
    with: {graph_name: minilm, io_names: distinct}
  compile:
    uses: htp_compile
    needs: [codegen]
    with: {soc: "${vars.soc}"}
  verify:
    uses: verify
    needs: [compile]
    with: {min_sqnr_db: 20, limit: "${vars.verify_limit}"}
  profile:
    uses: profile
    needs: [compile]
  release:
    uses: release
    needs: [verify, profile]

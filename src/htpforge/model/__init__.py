"""What every step shares: ONNX files, the static model, encodings and facts about ops."""

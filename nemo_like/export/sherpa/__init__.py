"""`--to onnx`: Whisper and Canary as the two ONNX graphs and the token list that sherpa-onnx loads."""

path: unsloth/Qwen3-VL-8B-Instruct-GGUF:Q8_0
mmproj: F32

path: Qwen/Qwen3-VL-8B-Instruct-GGUF:Q4_K_M

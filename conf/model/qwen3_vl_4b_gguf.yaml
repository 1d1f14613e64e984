path: Qwen/Qwen3-VL-4B-Instruct-GGUF:Q4_K_M

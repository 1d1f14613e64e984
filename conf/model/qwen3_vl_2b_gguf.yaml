path: Qwen/Qwen3-VL-2B-Instruct-GGUF:Q4_K_M

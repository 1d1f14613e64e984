path: ggml-org/gemma-3-1b-it-GGUF:Q4_K_M

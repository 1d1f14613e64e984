path: ggml-org/gemma-3-4b-it-GGUF:Q4_K_M

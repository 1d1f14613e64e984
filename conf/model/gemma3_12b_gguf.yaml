path: ggml-org/gemma-3-12b-it-GGUF:Q4_K_M

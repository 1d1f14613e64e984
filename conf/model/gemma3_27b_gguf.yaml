path: ggml-org/gemma-3-27b-it-GGUF:Q4_K_M

path: bartowski/gemma-2-9b-it-GGUF:Q4_K_M

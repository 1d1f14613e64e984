path: bartowski/gemma-2-27b-it-GGUF:Q4_K_M

path: bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M

path: bartowski/Mistral-7B-Instruct-v0.3-GGUF:Q4_K_M

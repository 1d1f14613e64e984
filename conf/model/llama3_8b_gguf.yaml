path: bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M

path: bartowski/gemma-2-9b-it-GGUF:Q8_0

path: unsloth/gemma-3-4b-it-GGUF:Q8_0
mmproj: BF16

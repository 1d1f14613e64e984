path: bartowski/Mistral-Large-Instruct-2407-GGUF:IQ3_XXS

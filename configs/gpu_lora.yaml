# One GPU, with LoRA.
model_name_or_path: HuggingFaceTB/SmolLM2-1.7B-Instruct
method: lora

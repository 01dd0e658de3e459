# A 7B model on one GPU: LoRA over a 4-bit base.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
method: lora
quantize_bits: 4
activation_checkpointing: true
max_length: 4096

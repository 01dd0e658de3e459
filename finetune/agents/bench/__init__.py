"""`finetune bench`: scores an agent's process and answers on tasks with simulated tools."""

"""What the model reads: conversations, tool calls, traces and token ids."""

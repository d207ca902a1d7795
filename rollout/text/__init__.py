"""From sampled token ids to text, reasoning and tool calls, for the engine, the server and the trainer."""

"""Where logits come from: the native engine, or an outside library behind a thin adapter."""

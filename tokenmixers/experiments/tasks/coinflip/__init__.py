"""`tokenmixers coinflip`: direct answers, chain of thought and Thinking States on longer problems than trained on."""

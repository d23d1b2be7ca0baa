"""The engine for machines with no GPU: OpenAI's two completion routes, over transformers."""

"""All that is known of Hugging Face's transformers, peft and accelerate. Only generation imports them."""

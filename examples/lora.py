"""A LoRA adapter with error bars: train it, fit a posterior over it, calibrate, and mark the doubtful tokens.

The adapter learns which part each product code stands for. Asked about a code that it never saw, the model
answers just as fluently. This needs peft: pip install peft
"""

import random
import sys
import tempfile

import peft
import torch
import transformers

import uqkernels as uq

PARTS = ["bolt", "gear", "pump", "valve", "spring", "filter"]
CODES = [f"{letter} {number}" for letter in "ABC" for number in (1, 2)]


def question(code):
    return f"Product code {code} is a"


def examples(tokenizer, count, seed):
    """Only the answers have labels. One in ten is wrong, as in real records."""
    draws, rows = random.Random(seed), []
    for n in range(count):
        part = draws.choice(PARTS) if draws.random() < 0.1 else PARTS[n % len(CODES)]
        prompt, answer = (
            tokenizer(text).input_ids for text in (question(CODES[n % len(CODES)]), f" {part} .")
        )
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def marked(tokenizer, tokens, doubts, threshold):
    words = (tokenizer.decode(token) for token in tokens)
    return "".join(
        f"[{word}]" if doubt > threshold else word for word, doubt in zip(words, doubts, strict=True)
    )


def main(name="distilbert/distilgpt2", steps=60):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=base.config.model_type == "gpt2"
    )
    model = peft.get_peft_model(base, config)

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=5e-3,
            per_device_train_batch_size=12,
            save_strategy="no",
            report_to=[],
            dataloader_pin_memory=False,
        )
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(
            model, settings, collate, examples(tokenizer, 48, 0), examples(tokenizer, 24, 1)
        )
        trainer.train()

    # Only the adapter is trainable, so the posterior is over it alone.
    model.eval()
    posterior = uq.DiagonalPosterior.fit_laplace(
        model, trainer.get_train_dataloader(), likelihood="classification", num_samples=4
    )
    predictor = uq.Predictor(model, posterior, num_samples=16).calibrate(trainer.get_eval_dataloader())

    prompts = [question(code) for code in [*CODES, "Z 7", "Q 9"]]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    out = uq.generate(
        predictor,
        batch.input_ids,
        batch.attention_mask,
        max_new_tokens=2,
        pad_token_id=tokenizer.pad_token_id,
    )
    threshold = out.mutual_information[: len(CODES)].nan_to_num().max()
    print("\nTokens in [brackets] have more doubt than any in an answer about a known code.")
    for prompt, tokens, doubts in zip(prompts, out.tokens, out.mutual_information, strict=True):
        print(f"{prompt}{marked(tokenizer, tokens, doubts, threshold):<20} doubt {doubts[0]:.3f}")
    return out


if __name__ == "__main__":
    main(*sys.argv[1:2])

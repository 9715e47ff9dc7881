"""What a default last-layer fit of GPT-2 leaves of the probability of its greedy tokens, on new prompts."""

import torch
import transformers

import uqkernels as uq
from benchmarks.quality import report

MODEL, FITTED, NEW_TOKENS = "openai-community/gpt2", (8, 128), 16
PROMPTS = {
    "facts": ["The capital of France is", "Water boils at a temperature of", "Albert Einstein was born in"],
    "stories": ["Once upon a time, there was", "She opened the door and saw", "It was a dark and stormy"],
    "reviews": ["This film is a", "the acting is wooden , and the plot", "I would not recommend this hotel"],
    "programs": ["def add(a, b):\n", "import numpy as np\nimport", "for (int i = 0; i <"],
    "lists": ["1, 2, 3, 4,", "Monday, Tuesday, Wednesday,", "Q: What is two plus two?\nA:"],
}


@torch.no_grad()
def main(argv=None):
    args = report.parser(__doc__, seeds=1).parse_args(argv)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        MODEL, padding_side="left", pad_token="<|endoftext|>"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    text = (args.data / "wikitext2_valid.txt").read_text("utf-8")[:10_000]
    ids = torch.tensor(tokenizer(text).input_ids[: FITTED[0] * FITTED[1]]).view(FITTED)
    posterior = uq.LinearizedPosterior.fit(
        model, [{"input_ids": ids, "labels": ids}], likelihood="classification"
    )
    predictor, rows = uq.Predictor(model, posterior), []
    for kind, prompts in PROMPTS.items():
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        ours = uq.generate(predictor, **inputs, max_new_tokens=NEW_TOKENS)
        own = model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        ratios = (ours.probability / torch.stack(own.logits, 1).softmax(2).amax(2))[ours.mask]
        figures = ratios.mean(), ratios.min(), ours.mutual_information.nanmean()
        rows.append([kind, *(f"{x:.2f}" for x in figures)])
    print(posterior)
    print(report.table(["Prompts", "Mean ratio", "Least ratio", "Mutual information"], rows))


if __name__ == "__main__":
    main()

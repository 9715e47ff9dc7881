"""Do error bars from `relative` find a retrieval model's wrong hits better than the gap between its scores?

Each query is the first sentence of a paragraph, and its right hit is the rest of that paragraph.
"""

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from torch import nn

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.data import read_words

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SCALE, DRAWS, TOKENS, BATCH = 0.05, 8, 64, 25


class Encoder(nn.Module):
    """The embedding of each text, or its scores for some [B, K, D] `candidates`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, candidates=None):
        tokens = self.model(input_ids, attention_mask).last_hidden_state
        embedding = nn.functional.normalize((tokens * attention_mask[..., None]).sum(1), dim=-1)
        return embedding if candidates is None else (candidates * embedding[:, None]).sum(-1)


def draw_task(paragraphs, count, rng):
    """Queries, and at the same places their passages. They are sorted by length, which spares padding."""
    chosen = (paragraphs[n] for n in rng.choice(len(paragraphs), count, replace=False))
    pairs = [(first, " . ".join(rest)) for first, *rest in chosen]
    return zip(*sorted(pairs, key=lambda pair: len(pair[0])), strict=True)


@torch.no_grad()
def run(encoder, tokenizer, queries, passages, seed):
    """The share of wrong hits, and each measure's AUROC for finding them."""

    def batches(texts):
        for start in range(0, len(texts), BATCH):
            options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
            batch = tokenizer(list(texts[start : start + BATCH]), **options)
            yield batch.input_ids, batch.attention_mask

    index = torch.cat([encoder(*batch) for batch in batches(passages)])
    posterior = uq.DiagonalPosterior.relative(encoder, SCALE)
    exact = uq.Predictor(encoder, posterior, "adjoint")
    sampled = uq.Predictor(encoder, posterior, "tangents", num_samples=DRAWS, seed=seed)
    rows = []
    for batch in batches(queries):
        embedding = sampled(*batch)
        hits = (embedding.mean @ index.T).topk(2).indices
        scores = exact(*batch, index[hits])
        gap_var = scores.var.sum(1) - 2 * scores.cov[:, 0, 1]
        rows.append((hits[:, 0], scores.mean, scores.var[:, 0], gap_var, embedding.var.sum(1)))
    hit, score, score_var, gap_var, embedding_var = map(torch.cat, zip(*rows, strict=True))
    is_wrong, gap = hit != torch.arange(len(hit)), score[:, 0] - score[:, 1]
    doubts = {
        "a small gap": -gap,
        "a low best score": -score[:, 0],
        "the embedding's variance": embedding_var,
        "the best score's variance": score_var,
        "the gap's variance": gap_var,
        "a small gap over its sd": -gap / gap_var.sqrt(),
    }
    aurocs = {name: uq.metrics.auroc(x[~is_wrong], x[is_wrong]) for name, x in doubts.items()}
    return float(is_wrong.float().mean()), aurocs


def main(argv=None):
    parser = report.parser(__doc__, seeds=4)
    parser.add_argument("--queries", type=report.positive, default=125, help="and passages, for each seed")
    args = parser.parse_args(argv)
    words = read_words(args.data / "wikitext2_test.txt", 1)
    lines = " ".join(word for word in words if word != "<unk>").replace("@", "").split("<eos>")
    paragraphs = [[x for x in line.split(" . ") if len(x.split()) >= 6] for line in lines]
    paragraphs = [sentences for sentences in paragraphs if len(sentences) >= 3]
    if len(paragraphs) < args.queries:
        parser.error(f"the text has only {len(paragraphs)} paragraphs of three sentences or more")

    encoder = Encoder(transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tasks = (draw_task(paragraphs, args.queries, np.random.default_rng(seed)) for seed in range(args.seeds))
    results = [run(encoder, tokenizer, *task, seed) for seed, task in enumerate(tasks)]
    wrong, runs = zip(*results, strict=True)

    aurocs = {name: report.column(runs, name) for name in runs[0]}
    rows = [[name, report.spread(x), report.spread(x - aurocs["a small gap"])] for name, x in aurocs.items()]
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    ax = figure.subplots()
    for name, x in aurocs.items():
        ax.plot(x, [name] * len(x), "o")
    ax.axvline(0.5, color="grey", linewidth=0.8)
    ax.set(xlabel="AUROC for wrong hits, one dot for each seed")
    ax.invert_yaxis()
    table = report.table(["Measure", "AUROC", "Less the gap's"], rows)
    report.publish(args.out, "retrieval", [f"Share of wrong hits: {report.spread(wrong)}", table], figure)


if __name__ == "__main__":
    main()

"""Per-token mutual information from sign noise and rounded products, beside as many Gaussian draws."""

import numpy as np
import torch
from scipy.stats import spearmanr

import uqkernels as uq
from benchmarks.models.test_language import DRAWS, MODELS, in_blocks, transformers
from benchmarks.quality import report
from benchmarks.quality.data import read_words

TOKENS, TRUE_DRAWS = 64, 96


@torch.no_grad()
def main(argv=None):
    parser = report.parser(__doc__, seeds=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="those to run")
    args, rows = parser.parse_args(argv), []
    text = " ".join(read_words(args.data / "wikitext2_test.txt", 1)[1000:1200])
    for name in args.models:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32).eval()
        ids = transformers.AutoTokenizer.from_pretrained(MODELS[name])(text, return_tensors="pt").input_ids
        # The same variances in both forms, so that one truth serves.
        rank_one = in_blocks(model, "rank one")
        unstructured = uq.DiagonalPosterior(dict(rank_one.variances))

        def doubt(posterior, precision, seed, count=DRAWS, model=model, ids=ids):
            options = {"num_samples": count, "precision": precision, "seed": seed}
            predictor = uq.Predictor(model, posterior, "tangents", likelihood="classification", **options)
            return predictor(ids[:, :TOKENS], use_cache=False).mutual_information()[0].numpy()

        truth = doubt(unstructured, "full", 1000, TRUE_DRAWS)
        kinds = {
            "Gaussian": (unstructured, "full"),
            "low rank": (rank_one, "fast"),
            "flipped": (unstructured, "fast"),
        }
        for kind, settings in kinds.items():
            runs = [doubt(*settings, seed) for seed in range(args.seeds)]
            ranks, sizes = [spearmanr(x, truth)[0] for x in runs], [np.mean(x / truth) for x in runs]
            rows.append([name, kind, report.spread(ranks), report.spread(sizes, 2)])
    print(report.table(["Model", "Draws", "Rank correlation", "Size"], rows))


if __name__ == "__main__":
    main()

"""The report's tables of speed, beside their targets."""

from benchmarks.gpu.targets import LINEAR, MODELS, OPS


def table(headings, rows):
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]


def ratio(times, top, bottom, form="{:.2f}"):
    return form.format(times[top] / times[bottom]) if {top, bottom} <= times.keys() else "–"


def row(case, times, target, met, *cells):
    if not times:
        return [case, "not measured", *["–"] * (len(cells) + 2), target or "–"]
    verdict = f"{target}: {'met' if met(times) else 'missed'}" if target else "–"
    baselines = (ratio(times, name, "ours") for name in ("eager", "compiled"))
    return [
        case,
        f"{times['ours'] * 1e6:,.0f}",
        *baselines,
        *(ratio(times, *cell) for cell in cells),
        verdict,
    ]


def tables(seconds):
    first, share = ["Work", "Ours, µs", "Eager / ours", "torch.compile / ours"], "{:.0%}"
    cells = ("copy", "ours", share), ("copy", "cuda", share), ("ours", "cuda")
    ops = [
        row(
            case,
            seconds.get(case),
            least and share.format(least),
            lambda t, least=least: t["copy"] >= least * t["ours"],
            *cells,
        )
        for case, least in OPS.items()
    ]
    own = "torch's own"
    models = [
        row(
            case, seconds.get(case), f"{most}", lambda t, most=most: t["ours"] <= most * t[own], ("ours", own)
        )
        for case, most in MODELS.items()
    ]
    linear = [row(case, seconds.get(case), None, None, ("unfused", "ours")) for case in LINEAR]
    return [
        "Float32. Ours is the automatic choice: Triton, on a GPU. Targets are for an H100 or H200.\n",
        *table([*first, "Share of copy bandwidth", "CUDA's share", "Ours / CUDA", "Target"], ops),
        "\nBfloat16, against flash attention or one pass. A frozen call and its model are in CUDA graphs.\n",
        *table([*first, "Ours / torch's own", "Target"], models),
        "\nThe fused linear kernel, forced, against torch's products followed by our GELU.\n",
        *table([*first, "Unfused / ours", "Target"], linear),
    ]

"""Error bars for a pretrained vision model, with default settings throughout: `make demo`.

DINOv2 (Oquab et al., 2023) gets a linear head for the handwritten digits that come with scikit-learn
(Alpaydin and Kaynak, 1998). The unfamiliar inputs are pieces of a photograph that comes with it too.
"""

import shutil
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import uqkernels as uq

try:
    import transformers
    from PIL import Image, ImageDraw
    from sklearn import datasets
except ImportError as error:
    raise ImportError('the demo needs more packages: pip install ".[demo]"') from error

RISK = FALSE_ALARM = 0.05
PIXELS, MEAN, SD = 56, 0.45, 0.23
# The picture has tiles of this size, and two rows of each kind of input.
TILE, COLUMNS = 68, 14


def chosen_device():
    if torch.cuda.is_available():
        print(f"Running on {torch.cuda.get_device_name()}.")
        return "cuda"
    if not shutil.which("nvidia-smi"):
        reason = "there is no NVIDIA driver"
    elif torch.version.cuda is None:
        reason = f"torch {torch.__version__} was built without CUDA"
    else:
        reason = (
            f"the driver is too old for CUDA {torch.version.cuda}, which torch needs, or the GPU is hidden"
        )
    print(f"Running on the CPU, because {reason}.")
    return "cpu"


def as_images(grey):
    """The model's input, from [N, height, width] between 0 and 1."""
    return (F.interpolate(grey[:, None].float(), PIXELS, mode="bilinear").expand(-1, 3, -1, -1) - MEAN) / SD


def data(count):
    """Digits to train on, to calibrate on and to test on, and pieces of the photograph."""
    digits = datasets.load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[:count]
    x, y = as_images(torch.tensor(digits.images)[order] / 16), torch.tensor(digits.target)[order]
    photograph = torch.tensor(datasets.load_sample_image("china.jpg").mean(2)) / 255
    pieces = photograph[200:].unfold(0, 64, 64).unfold(1, 64, 64).flatten(0, 1)
    return *zip(x.chunk(3), y.chunk(3), strict=True), as_images(pieces)


def trained_model(x, y, device):
    """What a user already has. Nothing in it is from uqkernels."""
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "facebook/dinov2-small", num_labels=10
    )
    head, model.classifier = model.classifier.to(device), torch.nn.Identity()
    with torch.no_grad():
        features = model.to(device).eval()(x.to(device)).logits
    optimizer = torch.optim.Adam(head.parameters(), 1e-2, weight_decay=1e-4)
    for _ in range(500):
        optimizer.zero_grad()
        F.cross_entropy(head(features), y.to(device)).backward()
        optimizer.step()
    model.classifier = head
    return model


def tiles(title, x, prediction):
    """The first inputs, each framed and captioned with what was done with it."""
    picture = Image.new("RGB", (COLUMNS * TILE + 8, 2 * (TILE + 20) + 32), "white")
    draw = ImageDraw.Draw(picture)
    draw.text((8, 6), title, "black", font_size=16)
    greys = ((x[: 2 * COLUMNS, 0] * SD + MEAN) * 255).clamp(0, 255).byte().cpu().numpy()
    answers, withheld = prediction.decision(), prediction.abstain(RISK)
    flagged = prediction.unfamiliar(FALSE_ALARM)
    for n, grey in enumerate(greys):
        caption, colour = f"says {answers[n]}", "seagreen"
        if flagged[n]:
            caption, colour = "flagged", "crimson"
        elif withheld[n]:
            caption, colour = "withheld", "darkorange"
        left, top = 10 + n % COLUMNS * TILE, 34 + n // COLUMNS * (TILE + 20)
        draw.rectangle((left - 3, top - 3, left + PIXELS + 2, top + PIXELS + 2), colour)
        picture.paste(Image.fromarray(grey), (left, top))
        draw.text((left + PIXELS // 2, top + PIXELS + 4), caption, colour, anchor="ma", font_size=13)
    return picture


def save_picture(path, upper, lower):
    picture = Image.new("RGB", (upper.width, upper.height + lower.height))
    picture.paste(upper)
    picture.paste(lower, (0, upper.height))
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def seconds(call):
    return min(timeit.repeat(lambda: call().sum().item(), number=1, repeat=3))


def main(count=None, picture=Path("results/demo.png")):
    device = chosen_device()
    train, validation, (x, y), photos = data(count)
    print("Training a head on the pretrained model ...")
    model, x, y, photos = trained_model(*train, device), x.to(device), y.to(device), photos.to(device)
    train, validation = (DataLoader(TensorDataset(*part), 100) for part in (train, validation))

    print("Fitting and calibrating ...")
    posterior = uq.LinearizedPosterior.fit(model, train, likelihood="classification")
    predictor = uq.Predictor(model, posterior).calibrate(validation)
    prediction, of_photos = predictor(x), predictor(photos)
    answers, doubt, withheld = (
        prediction.decision(),
        prediction.mutual_information(),
        prediction.abstain(RISK),
    )

    print(f"\n{'digit':>5}{'answer':>8}{'probability':>13}{'doubt, nats':>13}")
    for n in [*range(4), *prediction.max_prob().argsort()[:3]]:
        note = "  withheld" if withheld[n] else ""
        print(f"{y[n]:5}{answers[n]:8}{prediction.max_prob()[n]:13.3f}{doubt[n]:13.3f}{note}")
    is_wrong = (answers != y).float()
    scores = {
        "error": is_wrong.mean(),
        "withheld": withheld.float().mean(),
        "risk": is_wrong[~withheld].mean(),
        "flagged": of_photos.unfamiliar(FALSE_ALARM).float().mean(),
        "false alarms": prediction.unfamiliar(FALSE_ALARM).float().mean(),
    }
    print(f"\nOf {len(y)} new digits, the model gets {scores['error']:.1%} wrong.")
    print(f"At a risk of {RISK:.0%} it withholds {scores['withheld']:.1%} of them.")
    print(f"Of those that it answers, it gets {scores['risk']:.1%} wrong.")
    print(f"It flags {scores['flagged']:.0%} of the photograph's pieces as unfamiliar,", end=" ")
    print(f"and {scores['false alarms']:.1%} of the digits.")
    save_picture(
        picture, tiles("New digits", x, prediction), tiles("Pieces of a photograph", photos, of_photos)
    )
    print(f"{picture} shows some of each.")

    with torch.no_grad():
        passes = seconds(lambda: predictor(x[:64]).mutual_information()) / seconds(
            lambda: model(x[:64]).logits
        )
    print(f"All this costs {passes:.2f} ordinary passes of the model.")
    return scores


if __name__ == "__main__":
    main()

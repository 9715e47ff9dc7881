"""Flagging inputs that have drifted away from the training data. A classifier takes the same calls."""

import torch
from toy import trained, wave

import uqkernels as uq

FALSE_ALARM = 0.02


def main():
    torch.manual_seed(0)
    x, y = wave(200)
    model = trained(x, y, 1)
    posterior = uq.LinearizedPosterior.fit(model, [(x, y)], likelihood="regression")
    # Held-out data set the threshold, so that 2% of inputs like them raise a false alarm.
    predictor = uq.Predictor(model, posterior).calibrate([wave(1000)])

    flagged = {}
    for shift in (0, 1, 2, 5):
        traffic = wave(1000)[0] + shift
        flagged[shift] = float(predictor(traffic).unfamiliar(FALSE_ALARM).float().mean())
        print(
            f"shift {shift}: {flagged[shift]:4.0%} flagged, {(traffic > 2).float().mean():4.0%} out of range"
        )
    return flagged


if __name__ == "__main__":
    main()

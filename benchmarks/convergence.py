"""Trains a byte-level Llama on a text in fp32 and in ten bytes a parameter, and compares the losses.

The text must last for all steps, so that each loss is measured on text that the model has not seen.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import numpy.typing as npt

import one_rank
from shapes import Shape

MODEL = Shape(layers=3, hidden=128, mlp=352, kv_heads=2, vocabulary=256, batch=8)
SEQUENCE = 128
FINAL_STEPS = 50  # The final loss is their mean.
SMOOTHING = 20
MODES = {
    "fp32": {"dtype": "fp32"},
    "bf16 with 8-bit moments": {"dtype": "bf16", "moments": "8bit"},
}
COLOURS = ["#1f6feb", "#e8590c"]

Curves = dict[str, list[list[float]]]  # By mode and seed: the loss at each step.


def losses(text: npt.NDArray[np.uint8], steps: int, seed: int, mode: dict[str, str]) -> list[float]:
    curve: list[float] = []
    settings = {"steps": steps, "seed": seed, "seq_len": SEQUENCE, "batch_size": MODEL.batch, "lr": 3e-3}
    with tempfile.TemporaryDirectory() as folder:
        one_rank.train(
            Path(folder),
            MODEL.config(),
            text,
            lambda metrics: curve.append(metrics["loss"]),
            **settings,
            **mode,
        )
    return curve


def picture(curves: Curves, steps: int) -> str:
    width, height, margin, top_loss, bottom_loss = 720, 360, 48, 3.0, 1.5

    def x(step: float) -> float:
        return margin + (width - 1.5 * margin) * step / steps

    def y(loss: float) -> float:
        return margin / 2 + (height - 1.5 * margin) * (top_loss - loss) / (top_loss - bottom_loss)

    def label(left: float, top: float, words: str, style: str) -> str:
        return f'<text x="{left:.0f}" y="{top:.0f}" {style}>{words}</text>'

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for loss in np.arange(bottom_loss, top_loss + 0.1, 0.25):
        parts.append(f'<path d="M{x(0)} {y(loss):.0f}H{x(steps)}" stroke="#ddd"/>')
        parts.append(label(margin - 6, y(loss) + 4, f"{loss:.2f}", 'text-anchor="end"'))
    parts += [
        label(x(s), height - 30, str(s), 'text-anchor="middle"') for s in range(0, steps + 1, steps // 5)
    ]
    caption = f"Loss by step, one line a seed, as the mean of {SMOOTHING} steps"
    parts.append(label(width / 2, height - 10, caption, 'text-anchor="middle"'))
    for row, ((mode, seeds), colour) in enumerate(zip(curves.items(), COLOURS, strict=True)):
        parts.append(label(width - 220, 50 + 18 * row, mode, f'fill="{colour}" font-weight="bold"'))
        for curve in seeds:
            means = (
                (end, statistics.fmean(curve[end - SMOOTHING : end]))
                for end in range(SMOOTHING, steps + 1, 4)
            )
            points = " ".join(f"{x(end):.0f},{y(loss):.1f}" for end, loss in means if loss <= top_loss)
            parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" opacity="0.75"/>')
    frame = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--svg", type=Path, help="where to draw the curves")
    args = parser.parse_args()
    text = np.fromfile(args.text, dtype=np.uint8)
    if not FINAL_STEPS <= args.steps <= (len(text) - 1) // SEQUENCE // MODEL.batch:
        parser.error(
            f"--steps is at least {FINAL_STEPS}, and each takes {SEQUENCE * MODEL.batch} bytes of the text"
        )

    curves: Curves = {mode: [] for mode in MODES}
    for seed in range(args.seeds):
        for mode, settings in MODES.items():
            curves[mode].append(losses(text, args.steps, seed, settings))
        full, packed = (statistics.fmean(curves[mode][seed][-FINAL_STEPS:]) for mode in MODES)
        print(
            f"seed {seed}: fp32 {full:.4f}, 8-bit {packed:.4f}, difference {packed / full - 1:+.2%}",
            flush=True,
        )
    if args.svg:
        args.svg.write_text(picture(curves, args.steps))


if __name__ == "__main__":
    main()

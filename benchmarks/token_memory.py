"""Peak memory for each token's uncertainty under distilgpt2 with LoRA, beside one plain forward pass.

    python -m benchmarks.token_memory

Each runs in a process of its own, and counts what it adds to the loaded model. It needs Linux.
"""

import argparse
import multiprocessing
import re
import time
from pathlib import Path

import torch

import dither


def resident(field: str) -> float:
    """In MB."""
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def measure(tokens: int, draws: int | None) -> tuple[float, float, float]:
    """The memory before, what is added at the peak, and the CPU seconds. Without draws, of the plain pass."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    adapters = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), adapters).eval()
    posterior, x = (
        dither.BayesByBackprop(model, num_data=1000).posterior("categorical"),
        torch.randint(5000, (1, tokens)),
    )
    posterior.predict(x[:, :2], 2)  # pages the weights in, and loads the kernels
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = resident("VmRSS"), time.process_time()
    with torch.no_grad():
        found = model(x).logits[..., 0] if draws is None else posterior.predict(x, draws).epistemic
    assert found.shape == x.shape
    return before, resident("VmHWM") - before, time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--draws", type=int, default=32)
    given = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, drawn = pool.starmap(measure, [(given.tokens, None), (given.tokens, given.draws)], 1)
    for name, figures in (("plain pass", plain), (f"{given.draws} draws", drawn)):
        print("{:<12}{:.0f} MB before, {:.0f} MB more at the peak, {:.1f} s".format(name, *figures))
    print(f"ratio of what is added: {drawn[1] / plain[1]:.2f}")


if __name__ == "__main__":
    main()

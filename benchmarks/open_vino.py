"""OpenVINO GenAI's pipeline with paged attention, on a model that optimum-cli exported.

This runs in the peers' environment. The stateful model, without pages, was not faster in any phase.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

NAME = f"OpenVINO {ov.get_version().split('-')[0]}"


def _converted(folder: str, name: str, weights: str) -> Path:
    """Returns the model's folder with weights of this format, which is made on first use."""
    path = Path("build", f"{name}-openvino-{weights}")
    if path.exists():
        return path
    shutil.rmtree(partial := path.with_name(f"{path.name}.partial"), ignore_errors=True)
    command = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino"]
    options = ["--model", folder, "--task", "text-generation-with-past", "--weight-format", weights]
    if weights == "int8":
        options.append("--sym")  # Without zero points its kernels are up to a tenth faster.
    done = subprocess.run(
        [*command, *options, partial], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"optimum-cli cannot export {folder}:\n{done.stderr}")
    return partial.rename(path)


class Decoder:
    def __init__(
        self, folder: str, name: str, threads: int, weights: str, **properties: object
    ) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.cache_size = False, 1
        scheduler.max_num_batched_tokens = 512  # 256, or a whole prompt, is as fast.
        properties = {"INFERENCE_NUM_THREADS": threads, **properties}
        path = _converted(folder, name, weights)
        self._pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)

    def stream(self, prompts: list[list[int]], steps: int) -> Iterator[list[int]]:
        options = genai.GenerationConfig(max_new_tokens=steps, ignore_eos=True)
        handles = [
            self._pipeline.add_request(row, ov.Tensor(np.array([ids])), options)
            for row, ids in enumerate(prompts)
        ]
        for _ in range(steps):
            while not all(handle.can_read() for handle in handles):
                self._pipeline.step()
            yield [handle.read().popitem()[1].generated_ids[0] for handle in handles]

"""SmolLM2-135M as compressed-tensors itself writes it. Run with -s to see the perplexities."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from scipy import special

from outrider.weights.locate import download, open_checkpoint
from tests.support.running import loaded, run_in_chunks

pytestmark = pytest.mark.real_model


def perplexities(folder, floats):
    """Those of transformers on the floats, and ours with float32 arithmetic and by default."""
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(topics["objects"])[:512]
    with torch.no_grad():
        runs = [floats(torch.tensor([tokens])).logits[0].numpy()]
    for rounding in "none", None:
        with loaded(folder, quantization=rounding, speculation="off") as model:
            runs.append(run_in_chunks(model.runner, tokens))
    logprobs = (special.log_softmax(logits[:-1], axis=1) for logits in runs)
    return [float(np.exp(-each[range(len(each)), tokens[1:]].mean())) for each in logprobs]


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "FP8_BLOCK"])
def test_perplexity_is_that_of_the_dequantized_model(tmp_path, preset):
    from tests.real.compressed_writer import schemes_of, write_compressed  # slow to import

    source = download(open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", lambda *_: None)).path
    floats = write_compressed(source, tmp_path, schemes_of(preset))
    expected, in_floats, by_default = perplexities(tmp_path, floats)
    print(f"\n{preset}: {expected:.3f}, in float32 {in_floats:.3f}, by default {by_default:.3f}")
    assert in_floats == pytest.approx(expected, rel=1e-4)
    assert by_default == pytest.approx(expected, rel=0.02)

"""Whether a torch program fits, and what its total rests on."""

import pandas as pd
import pytest

import latpred
from latpred.measurements.store import store

torch = pytest.importorskip("torch")

GIB = 2**30


def predictions(module, x):
    return latpred.predict_step(module, x, gpu="L4"), latpred.predict_module(module, x, gpu="L4")


@pytest.mark.parametrize(("gib", "fits"), [(20, True), (22, False)])
def test_activations_must_fit_what_cuda_reports_and_not_the_datasheet(gib, fits):
    # CUDA shows 22.07 GiB of an L4's 24. The input and the output are alive at once.
    x = torch.empty(gib * GIB // 4, dtype=torch.bfloat16, device="meta")
    for result in predictions(torch.nn.ReLU(), x):
        assert result.fits is fits
        said = [at for at, note in enumerate(result.notes) if "does not fit" in note]
        assert said == ([] if fits else [0])


def test_a_total_that_rests_on_a_stored_row_says_so():
    linear = torch.nn.Linear(512, 1024, bias=False, device="meta", dtype=torch.bfloat16)
    x = torch.empty(64, 512, dtype=torch.bfloat16, device="meta")
    assert all(result.measured_share == 0 for result in predictions(linear, x))
    row = {"op": "gemm", "gpu": "L4", "dtype": "bf16", "M": 64, "N": 1024, "K": 512}
    store.append(pd.DataFrame([row | {"backend": "torch", "gpu_time_ms": 0.02}]))
    for result in predictions(linear, x):
        assert (result.gpu_time_ms, result.measured_share) == (0.02, 1)
        assert result.notes[0].startswith("100% of the time rests on your stored measurements")


def test_an_assumption_is_one_note_however_many_modules_make_it():
    class Checked(torch.nn.Module):
        def forward(self, x):
            return x if x.isnan().any() else x.relu()

    model = torch.nn.Sequential(Checked(), Checked(), Checked())
    notes = latpred.predict_step(model, torch.empty(8, device="meta"), gpu="H100").notes
    assert [note[:13] for note in notes if "come out false" in note] == ["0 and 2 more:"]

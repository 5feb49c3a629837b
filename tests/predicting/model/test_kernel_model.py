"""Which of a head's entries answer for an unseen GPU."""

import pytest

from latpred.predicting.model.kernel_model import KernelModel


@pytest.mark.parametrize("backend", ["vllm", "transfer-engine"])
@pytest.mark.parametrize(
    ("forests", "is_own"),
    [(["shared"], True), (["transfer"], False), (["transfer", "transfer@{}"], True)],
)
def test_the_constants_are_those_whose_errors_the_trees_learned(backend, forests, is_own):
    common, own = {"floor_us": 1.0}, {"floor_us": 2.0}
    head = KernelModel(
        op="gemm",
        kernels="16bit",
        inputs=[],
        backends=[backend],
        gpus={},
        constants={"shared": common, f"shared@{backend}": own},
        ranges={},
        unaligned_shapes=0,
        rows=1,
        texts={key.format(backend): str for key in forests},
    )
    assert head.unseen_constants(backend) == (own if is_own else common)
    assert head.unseen_constants(None) == common

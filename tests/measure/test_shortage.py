import pytest

from floplens.pool import shortage


@pytest.mark.parametrize("settings", [{}, {"train": True}, {"train": True, "precision": "amp-bf16"}])
def test_the_batch_on_offer_fits_and_is_not_far_too_small(bench, settings):
    def peak(batch):
        return bench.count(input=f"torch.randn({batch}, 128, 64)", **settings).model.figures.memory.peak_bytes

    free_bytes = peak(1024) // 4
    batch = shortage.batch_that_fits(bench.model.result.trace, bench.model.options, free_bytes)
    assert 0.8 * free_bytes < peak(batch) <= free_bytes


def test_no_batch_is_offered_when_the_weights_are_too_large(bench):
    model = bench.count().model
    message = shortage.refusal(model.result.trace, model.options, "T4", 2**10)
    assert "T4 has 1.00 KiB free. A smaller batch is not enough: the weights take 33.0 KiB" in message

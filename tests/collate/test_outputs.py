"""How outputs are written and handed over: streamed after a pause, and to torch by DLPack."""

import gc
import time

import numpy as np
import pyarrow as pa
import pytest
import torch

from padwise import DataError, pad_batch


def after_a_pause(data, **options):
    """A large batch that follows a pause is written with streaming stores."""
    time.sleep(0.01)
    return pad_batch(data, **options)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("mask_dtype", ["int64", "bool"])
@pytest.mark.parametrize(
    ("width", "stored"), [(297, np.uint16), (298, np.int32), (299, np.int64), (300, np.uint64)]
)
def test_a_streamed_batch_has_every_value_in_its_place(width, stored, mask_dtype, side):
    rng = np.random.default_rng(width)
    lengths = np.array([width, *range(10), *rng.integers(1, width, 400)])
    values = rng.integers(1, 60_000, lengths.sum(), stored)
    lists = pa.ListArray.from_arrays([0, *np.cumsum(lengths)], values)
    options = {"pad_value": 7, "padding_side": side, "mask_dtype": mask_dtype}
    batch = after_a_pause(lists, return_position_ids=True, **options)

    real = (np.arange(width) < lengths[:, None])[:, :: -1 if side == "left" else 1]
    ids = np.full(real.shape, 7)
    ids[real] = values
    assert np.array_equal(batch["input_ids"], ids)
    assert np.array_equal(batch["attention_mask"], real)
    assert np.array_equal(batch["position_ids"], (real.cumsum(1) - 1) * real)


@pytest.mark.parametrize("place", [0, 1, 130, 300])
def test_a_streamed_value_that_does_not_fit_is_refused(place):
    values = np.ones((500, 301), np.uint64)
    values[321, place] = 2**63
    ids = pa.ListArray.from_arrays(np.arange(0, values.size + 1, 301), values.ravel())
    with pytest.raises(DataError, match="row 321"):
        after_a_pause(ids)


@pytest.mark.parametrize("dtypes", [("int64", "float32", "bool"), ("int32", "float64", "int32")])
@pytest.mark.parametrize("ids", [[[1, 2, 3], [4]], [[], []]])
def test_torch_gets_what_numpy_gets(dtypes, ids):
    data = {"input_ids": pa.array(ids, pa.list_(pa.int32())), "x": [0.5, 2.0], "y": [True, False]}
    options = dict(zip(("dtype", "float_dtype", "mask_dtype"), dtypes, strict=True))
    tensors, arrays = (pad_batch(data, return_tensors=kind, **options) for kind in ("pt", "np"))
    expected = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.testing.assert_close(dict(tensors), expected, rtol=0, atol=0)
    assert all(tensor.is_contiguous() for tensor in tensors.values())


def test_memory_is_reused_only_after_the_last_view_of_a_tensor_is_gone():
    view = pad_batch({"input_ids": [[5] * 1000]}, mask_names={"input_ids": None})["input_ids"][0]
    address = view.data_ptr()
    gc.collect()
    others = [pad_batch({"input_ids": [[6] * 1000]}) for _ in range(4)]
    assert view.tolist() == [5] * 1000
    del view
    others.append(pad_batch({"input_ids": [[6] * 1000]}))
    assert address in [tensor.data_ptr() for tensor in others[-1].values()]

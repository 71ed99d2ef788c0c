import pytest
import torch as th

from sb3_sail.common.observations import CHUNK_SIZE, tabulate


@pytest.mark.parametrize("n_rows", [1, CHUNK_SIZE, 2 * CHUNK_SIZE + 3])
def test_a_table_made_in_chunks_has_every_row_in_order_and_keeps_its_types(n_rows):
    wholes = [th.arange(3.0 * n_rows).view(n_rows, 3), th.arange(n_rows) % 3 == 0]
    sizes = []

    def columns_for(rows):
        sizes.append(len(rows))
        return [whole[rows] for whole in wholes]

    th.testing.assert_close(tabulate(columns_for, n_rows), wholes, rtol=0, atol=0)
    assert max(sizes) <= CHUNK_SIZE
